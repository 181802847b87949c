"""Creates the server's TLS context from PEM that is in memory."""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

from bpfskel.syscalls import memfd_create

from .security import Tls

VERSIONS = {"TLS12": ssl.TLSVersion.TLSv1_2, "TLS13": ssl.TLSVersion.TLSv1_3}
# Go's other two policies ask for a certificate without verifying it.
POLICIES = {
    "NoClientCert": ssl.CERT_NONE,
    "VerifyClientCertIfGiven": ssl.CERT_OPTIONAL,
    "RequireAndVerifyClientCert": ssl.CERT_REQUIRED,
}


class PemError(Exception):
    def __init__(self, part: Literal["certificate", "key", "authorities"], message: str) -> None:
        super().__init__(message)
        self.part = part


def create_server_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.minimum_version = VERSIONS[tls.min_version]
    context.maximum_version = VERSIONS[tls.max_version]
    context.verify_mode = POLICIES[tls.client_auth_type]
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN  # as in Go, trust intermediate CAs
    try:
        with _open_memory_file(tls.certificate) as certificate, _open_memory_file(tls.key) as key:
            context.load_cert_chain(certificate, key, _refuse_password)
    except ssl.SSLError as error:
        remedy = "give a PEM certificate and its own key"
        raise PemError("certificate", f"({_format_reason(error)}); {remedy}") from None
    if context.verify_mode != ssl.CERT_NONE:
        try:
            with _open_memory_file(tls.authorities) as authorities:
                context.load_verify_locations(authorities)
        except ssl.SSLError as error:
            remedy = "give a file of PEM certificates"
            raise PemError("authorities", f"({_format_reason(error)}); {remedy}") from None
    return context


@contextmanager
def _open_memory_file(content: bytes) -> Iterator[str]:
    """Python's ssl module takes a key only by its path."""
    with open(memfd_create("pem"), "wb") as file:
        file.write(content)
        file.flush()
        yield f"/proc/self/fd/{file.fileno()}"


def _refuse_password() -> str:
    """Without this, OpenSSL would prompt on the terminal."""
    raise PemError("key", "the key is encrypted; decrypt it with `openssl pkey`")


def _format_reason(error: ssl.SSLError) -> str:
    return (error.reason or "not PEM").lower().replace("_", " ")
