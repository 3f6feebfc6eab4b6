"""Sending objects by DICOMweb's STOW-RS (PS3.18, 10.5)."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import UTC
from email.utils import parsedate_to_datetime
from io import BytesIO
from pathlib import Path
from typing import Any

import httpx
from pydicom import Dataset, dcmread

from node.config.delivery import Destination
from node.network.client import create_tls_context
from node.network.store_result import StoreResult, StoreStatus, UnreachableError, parse_failure_reason
from node.network.stow_response import parse_datasets, parse_stow_response
from node.runtime import clock

DICOM_JSON = "application/dicom+json"
SOP_INSTANCE_UID = "00080018"
INSTANCE_ERROR_STATUSES = (400, 409, 413, 415, 422)
SERVICE_ERROR_STATUSES = (401, 403, 404, 405, 407, 429, 503)
MAX_RESPONSE_BYTES = 2**20
MAX_RETRY_AFTER_SECONDS = 3600


class StowTransport:
    def __init__(self, client: httpx.Client) -> None:
        self.client = client

    def check_connection(self) -> None:
        """DICOMweb has no echo, so test the URL and the credentials by searching for a nonexistent study."""
        response, _ = self._send_request("GET", "studies", params={"StudyInstanceUID": "2.25.0"})
        is_search_unsupported = response.status_code in (405, 501)
        if not response.is_success and not is_search_unsupported:
            raise UnreachableError(_format_status(response))

    def store_instance(self, data: bytes) -> StoreResult:
        """Send a Part 10 file in its own request, so that the response refers to that instance only."""
        instance = dcmread(BytesIO(data), specific_tags=["SOPClassUID", "SOPInstanceUID", "StudyInstanceUID"])
        boundary = secrets.token_hex(16)
        content = (
            f"--{boundary}\r\nContent-Type: application/dicom\r\n\r\n".encode() + data + f"\r\n--{boundary}--".encode()
        )
        headers = {"Content-Type": f'multipart/related; type="application/dicom"; boundary={boundary}'}
        try:
            response, body = self._send_request("POST", "studies", content=content, headers=headers)
        except _NoResponseError as error:
            return StoreResult(StoreStatus.NO_RESPONSE, str(error))
        retry_after_seconds = _parse_retry_after(response)
        if response.status_code in SERVICE_ERROR_STATUSES or 300 <= response.status_code < 400:
            raise UnreachableError(_format_status(response), retry_after_seconds)
        return replace(self._classify_response(response, body, instance), retry_after_seconds=retry_after_seconds)

    def _classify_response(self, response: httpx.Response, body: bytes, instance: Dataset) -> StoreResult:
        outcome, reason = parse_stow_response(body, instance.SOPInstanceUID), _format_status(response)
        if outcome.failure_reason is not None:
            return parse_failure_reason(outcome.failure_reason, instance.SOPClassUID)
        if response.is_success:
            if outcome.is_referenced or self._find_instance(instance):
                return StoreResult(StoreStatus.STORED)
            reason += ", but neither the response nor a search lists the object. Check `url`, and any login proxy"
        # After a gateway error, the server behind it may still have stored the instance.
        is_instance_error = response.status_code in INSTANCE_ERROR_STATUSES and "Retry-After" not in response.headers
        return StoreResult(StoreStatus.LIMITED_RETRY if is_instance_error else StoreStatus.NO_RESPONSE, reason)

    def _find_instance(self, instance: Dataset) -> bool:
        """Return whether a QIDO-RS search finds `instance`: the only evidence from a server that returns no body."""
        query = {keyword: str(instance.get(keyword)) for keyword in ("StudyInstanceUID", "SOPInstanceUID")}
        try:
            response, body = self._send_request("GET", "instances", params=query)
        except UnreachableError:
            return False
        found_uids = (dataset.get(SOP_INSTANCE_UID) for dataset in parse_datasets(body))
        return response.is_success and [instance.SOPInstanceUID] in found_uids

    def _send_request(self, method: str, path: str, **options: Any) -> tuple[httpx.Response, bytes]:
        host, body = self.client.base_url.netloc.decode(), bytearray()
        try:
            with self.client.stream(method, path, **options) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if len(body) > MAX_RESPONSE_BYTES:
                        raise _NoResponseError(f"the response from {host} exceeds {MAX_RESPONSE_BYTES=}")
        except (httpx.ConnectError, httpx.ConnectTimeout, UnicodeError) as error:
            raise UnreachableError(f"cannot connect to {host}: {error}") from None
        except httpx.RequestError as error:
            raise _NoResponseError(f"no response from {host} ({type(error).__name__})") from None
        if response.is_success and "html" in response.headers.get("Content-Type", ""):
            raise UnreachableError("the response is a web page, not DICOMweb. Check `url`, and any login proxy")
        return response, bytes(body)


class _NoResponseError(UnreachableError):
    pass


@contextmanager
def open_transport(destination: Destination) -> Iterator[StowTransport]:
    assert destination.url
    url, auth = destination.url, destination.auth
    token_header = (
        {"Authorization": f"Bearer {_read_secret(auth.token_file, is_token=True)}"} if auth and auth.token_file else {}
    )
    basic_auth = None
    if auth and auth.username and auth.password_file:
        basic_auth = auth.username, _read_secret(auth.password_file)
    with httpx.Client(
        base_url=url,
        auth=basic_auth,
        headers={"Accept": DICOM_JSON} | token_header,
        verify=create_tls_context(destination) if url.startswith("https:") else False,
        timeout=destination.timeout_seconds,
        trust_env=False,  # ignore proxy environment variables: results go only to the configured URL
    ) as client:
        yield StowTransport(client)


def _read_secret(path: Path, *, is_token: bool = False) -> str:
    """Read for each connection, so that a token can be renewed while the node runs."""
    try:
        secret = path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise UnreachableError(f"cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8')}") from None
    if not secret or not secret.isprintable() or (is_token and not secret.isascii()):
        raise UnreachableError(f"{path} must hold one line: the secret")
    return secret


def _parse_retry_after(response: httpx.Response) -> float:
    """Return Retry-After, in seconds or as an HTTP date, as a delay up to MAX_RETRY_AFTER_SECONDS; 0 if invalid."""
    value = response.headers.get("Retry-After", "")
    try:
        if value.replace(".", "", 1).isdecimal():
            delay_seconds = float(value)
        else:
            retry_at = parsedate_to_datetime(value)
            delay_seconds = retry_at.replace(tzinfo=retry_at.tzinfo or UTC).timestamp() - clock.get_time()
    except ValueError, OverflowError:
        return 0
    return min(max(delay_seconds, 0), MAX_RETRY_AFTER_SECONDS)


def _format_status(response: httpx.Response) -> str:
    return f"HTTP {response.status_code} ({httpx.codes.get_reason_phrase(response.status_code)})"
