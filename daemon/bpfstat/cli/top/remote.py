"""Takes snapshots from a running daemon, by asking its metrics path for the wire format."""

import base64
import os
import ssl
import time
from contextlib import closing
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import SplitResult, unquote, urlsplit

from ...config.ranges import DEFAULT_PORT
from ...errors import UserError
from ...ipc import wire
from ...limits import MAX_MESSAGE_BYTES
from ...model.snapshot import Snapshot
from ...text import escape_text
from .feed import SnapshotSource

_TIMEOUT_SECONDS = 10


class RemoteSource(SnapshotSource):
    """Connects only to the given address: it uses no proxy and follows no redirect."""

    def __init__(self, url: str, cacert: str | None, cert: str | None, key: str | None) -> None:
        self._url = _parse_url(url.strip(), default_scheme="https" if cacert or cert else "http")
        self.name = escape_text(self._url.netloc.rpartition("@")[2])
        if self._url.scheme == "http" and (cacert or cert):
            raise UserError("certificates need TLS; start the URL with https://")
        self._tls = _create_tls_context(cacert, cert, key) if self._url.scheme == "https" else None
        self._headers = {"Accept": wire.MEDIA_TYPE}
        if self._url.username:
            password = unquote(self._url.password or "") or os.environ.get("BPFSTAT_PASSWORD", "")
            credentials = base64.b64encode(os.fsencode(f"{unquote(self._url.username)}:{password}"))
            self._headers["Authorization"] = f"Basic {credentials.decode()}"

    def read(self) -> Snapshot:
        try:
            body = self._fetch_body()
            return wire.SNAPSHOTS.decode(body)
        except wire.WireError as error:
            raise self._build_error(error.cause, error.remedy) from error
        except ssl.SSLError as error:
            remedy = "check the scheme, --cacert and --cert"
            raise self._build_error(f"TLS failed: {error.reason}", remedy) from error
        except (OSError, HTTPException, UnicodeError) as error:
            remedy = "check that `bpfstat serve` listens there, and whether it needs https://"
            raise self._build_error(str(error), remedy) from error

    def _fetch_body(self) -> bytes:
        url, deadline = self._url, time.monotonic() + _TIMEOUT_SECONDS
        # Without a port, a bare host means the daemon's own and a full URL means the scheme's.
        host, port = url.hostname or "", url.port or (443 if self._tls else 80)
        connection = (
            HTTPSConnection(host, port, timeout=_TIMEOUT_SECONDS, context=self._tls)
            if self._tls
            else HTTPConnection(host, port, timeout=_TIMEOUT_SECONDS)
        )
        with closing(connection):
            connection.request("GET", url.path.rstrip("/") or "/metrics", headers=self._headers)
            with connection.getresponse() as response:
                body = bytearray()
                if response.status != HTTPStatus.OK:
                    remedy = "check the path, and the daemon's log"
                    if response.status == HTTPStatus.UNAUTHORIZED:
                        remedy = "put USER@ before the host and the password in $BPFSTAT_PASSWORD"
                    raise self._build_error(f"HTTP status {response.status}", remedy)
                while len(body) <= MAX_MESSAGE_BYTES and (chunk := response.read1(1 << 20)):
                    body += chunk
                    if time.monotonic() > deadline:
                        raise TimeoutError("timed out")
                return bytes(body)

    def _build_error(self, cause: str, remedy: str) -> UserError:
        port = "" if self._url.port else f":{443 if self._tls else 80}"
        address = f"{self.name}{port}{escape_text(self._url.path)}"
        return UserError(f"cannot read {address} ({escape_text(cause[:200])}); {remedy}")


def _parse_url(text: str, default_scheme: str) -> SplitResult:
    try:
        url = urlsplit(text if "://" in text else f"{default_scheme}://{text}")
        if url.port is None and "://" not in text:
            url = url._replace(netloc=f"{url.netloc}:{DEFAULT_PORT}")
        if url.scheme in ("http", "https") and url.hostname and url.port != 0:
            return url
    except ValueError:
        pass
    # The text is not repeated, since it may hold a password.
    raise UserError("--url is not an address; write [http[s]://]HOST[:PORT][/PATH]")


def _create_tls_context(cacert: str | None, cert: str | None, key: str | None) -> ssl.SSLContext:
    files = cacert
    try:
        context = ssl.create_default_context(cafile=cacert)
        if cert:
            files = f"{cert} and {key}" if key else cert
            context.load_cert_chain(cert, key)
    except OSError as error:
        raise UserError(f"cannot use {files} ({error.strerror}); give PEM files") from error
    return context
