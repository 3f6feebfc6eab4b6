"""The `destinations` and `delivery` sections of the configuration."""

import ssl
from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, field_validator, model_validator

from node.config.types import AeTitle, ConfigSection, ExistingFile, Host, OneOrMany, Port, TlsSettings
from sr_templates.catalogue import DEFAULT_OBJECTS, ObjectName


class ClientTls(TlsSettings):
    ca_file: ExistingFile | None = None  # by default, the system's CA certificates
    cert_file: ExistingFile | None = None
    key_file: ExistingFile | None = None

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a context for TLS 1.2 or later that verifies the peer's certificate and host name."""
        context = ssl.create_default_context(cafile=self.ca_file)
        if self.cert_file:
            context.load_cert_chain(self.cert_file, self.key_file, password=b"")  # never prompt
        return context

    @model_validator(mode="after")
    def _require_certificate(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("needs the cert_file that goes with its key_file")
        return self


class HttpAuth(ConfigSection):
    """Secrets are in separate files, so that the configuration can be shared and kept in version control."""

    username: str | None = None
    password_file: ExistingFile | None = None
    token_file: ExistingFile | None = None

    @model_validator(mode="after")
    def _validate_scheme(self) -> Self:
        if self.model_fields_set not in ({"username", "password_file"}, {"token_file"}):
            raise ValueError("must have either username and password_file, or token_file")
        return self


class Destination(ConfigSection):
    name: str = Field(default="archive", min_length=1)
    host: Host = "127.0.0.1"
    port: Port = 4242
    ae_title: AeTitle = "ORTHANC"
    url: str | None = None  # DICOMweb, instead of host, port and ae_title
    auth: HttpAuth | None = None
    tls: ClientTls | None = None
    objects: Annotated[tuple[ObjectName, ...], OneOrMany] = DEFAULT_OBJECTS
    send_when: Literal["always", "suspicious"] = "always"
    commitment: bool = False
    rejection_notes: bool = False
    timeout_seconds: float = Field(default=60, gt=0, le=86400)

    @property
    def address(self) -> str:
        return self.url or f"{self.ae_title} at {self.host}:{self.port}"

    @field_validator("url")
    @classmethod
    def _normalise_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            is_valid = False
        if not is_valid or parts.query or parts.fragment or not url.isprintable() or " " in url:
            raise ValueError("must be the root of a DICOMweb service, such as https://pacs.example.org/dicom-web")
        if parts.username is not None:
            raise ValueError("must hold no user name or password, since it appears in logs: put them under `auth`")
        # Vendors' manuals give the address with or without the resource's name.
        return parts.geturl().rstrip("/").removesuffix("/studies")

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        if self.url is None:
            if self.auth:
                raise ValueError("has `auth`, which is for DICOMweb and needs `url`")
        elif dimse_keys := sorted(self.model_fields_set & {"host", "port", "ae_title"}):
            raise ValueError(f"must have either `url` or `{dimse_keys[0]}`, not both")
        elif self.commitment:
            raise ValueError("has `commitment`, which needs host, port and ae_title in place of `url`")
        elif self.tls and not self.url.startswith("https:"):
            raise ValueError("has `tls`, so its url must begin with https://")
        return self


class DeliverySettings(ConfigSection):
    retry_seconds: float = Field(default=1, gt=0)
    retry_max_seconds: float = Field(default=60, gt=0)

    def compute_backoff_seconds(self, failure_count: int) -> float:
        """Return the exponential backoff after `failure_count` consecutive failures."""
        return min(self.retry_seconds * 2.0 ** min(failure_count - 1, 64), self.retry_max_seconds)
