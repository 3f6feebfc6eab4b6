"""The base class and the field types of the configuration sections."""

import ipaddress
import ssl
from abc import abstractmethod
from pathlib import Path
from typing import Annotated, Self

from pydantic import AfterValidator, Field, ValidationInfo, model_validator

from algorithms.filesystem import is_file_missing
from algorithms.yaml_settings import OneOrMany as OneOrMany
from algorithms.yaml_settings import Settings


class ConfigSection(Settings):
    """A section of `config.yaml`."""


def _resolve_relative_path(path: Path, info: ValidationInfo) -> Path:
    base_directory: Path = info.context["base_directory"] if info.context else Path()
    return (base_directory / path.expanduser()).absolute()


def _validate_file(path: Path) -> Path:
    if is_file_missing(path):
        raise ValueError(f"names {path}, which is not a file")
    try:
        path.stat()
    except OSError as error:
        raise ValueError(f"names {path}, which is inaccessible: {error.strerror}") from None
    return path


def _validate_port(port: int) -> int:
    if not 1 <= port <= 65535:
        raise ValueError(f"must be between 1 and 65535, not {port}")
    return port


def _validate_ae_title(title: str) -> str:
    if not (1 <= len(title) <= 16 and title.isascii() and title.isprintable() and "\\" not in title):
        raise ValueError(f"must be 1 to 16 ASCII characters without a backslash, not {title!r}")
    return title


def _validate_host(host: str) -> str:
    if not _is_ip_address(host) and not (host.isascii() and host.translate(str.maketrans("", "", "._-")).isalnum()):
        raise ValueError(f"must be a host name or an IP address, with no port or scheme, not {host!r}")
    return host


RelativePath = Annotated[Path, AfterValidator(_resolve_relative_path)]
ExistingFile = Annotated[RelativePath, AfterValidator(_validate_file)]
Port = Annotated[int, AfterValidator(_validate_port)]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Host = Annotated[str, AfterValidator(_validate_host)]
Seconds = Annotated[float, Field(ge=0)]


def _is_ip_address(host: str) -> bool:
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return False
    return True


def is_loopback(host: str) -> bool:
    return ipaddress.ip_address(host).is_loopback if _is_ip_address(host) else host.lower() == "localhost"


class TlsSettings(ConfigSection):
    @abstractmethod
    def create_ssl_context(self) -> ssl.SSLContext: ...

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        try:
            self.create_ssl_context()
        except OSError as error:
            raise ValueError(f"needs PEM certificates and their unencrypted key ({error.strerror})") from None
        return self


class ServerTls(TlsSettings):
    cert_file: ExistingFile
    key_file: ExistingFile
    ca_file: ExistingFile | None = None  # if set, a client must present a certificate signed by this CA

    def create_ssl_context(self) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.minimum_version = ssl.TLSVersion.TLSv1_2
        context.load_cert_chain(self.cert_file, self.key_file, password=b"")  # never prompt
        if self.ca_file:
            context.load_verify_locations(self.ca_file)
            context.verify_mode = ssl.CERT_REQUIRED
        return context
