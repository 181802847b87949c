"""The file of `--web.config.file`, in the format of Prometheus's exporter-toolkit."""

import logging
import re

from .node import ConfigNode, Fields
from .security import Security, Tls
lazy from .tls import POLICIES, VERSIONS, PemError, create_server_context

log = logging.getLogger(__name__)

_TLS_KEYS = (
    *("cert_file", "key_file", "min_version", "max_version"),
    *("client_auth_type", "client_ca_file", "client_allowed_sans"),
)
_UNSUPPORTED_TLS_KEYS = (
    *("cert", "key", "client_ca"),
    *("cipher_suites", "curve_preferences", "prefer_server_cipher_suites"),
)
_MAX_PEM_BYTES = 4 << 20
_HEADERS = (
    *("Content-Security-Policy", "Strict-Transport-Security"),
    *("X-Content-Type-Options", "X-Frame-Options", "X-XSS-Protection"),
)
# The salt's last character holds only two bits, and bcrypt rejects any other.
_BCRYPT = r"\$2[aby]\$(0[4-9]|1[0-8])\$[./A-Za-z0-9]{21}[.Oeu][./A-Za-z0-9]{31}"
_EMPTY_NODE = ConfigNode("")


def read_security(root: ConfigNode) -> Security:
    keys = ("tls_server_config", "http_server_config", "basic_auth_users")
    fields = root.as_fields(keys, unsupported=("rate_limit",))
    tls, http, users = (fields.get(key, _EMPTY_NODE) for key in keys)
    tls_fields = tls.as_fields(_TLS_KEYS, _UNSUPPORTED_TLS_KEYS)
    names = tls_fields.get("client_allowed_sans", _EMPTY_NODE).as_list()
    if not (tls or users):
        log.warning("%s sets neither TLS nor passwords", root.source_location)
    return Security(
        tls=_read_tls(tls, tls_fields) if tls.as_mapping() else None,
        allowed_names=frozenset(name.as_text() for name in names),
        users={name.encode(): _read_hash(value) for name, value in users.as_mapping().items()},
        headers=_read_headers(http),
    )


def _read_tls(section: ConfigNode, fields: Fields) -> Tls:
    min_version = fields.get("min_version", ConfigNode("TLS12")).as_choice(VERSIONS)
    max_version = fields.get("max_version", ConfigNode("TLS13")).as_choice(VERSIONS)
    if min_version > max_version:
        raise section.make_error("min_version is above max_version; swap them")
    certificate, key = (_read_pem(section, fields, name) for name in ("cert_file", "key_file"))
    policy = fields.get("client_auth_type", ConfigNode("NoClientCert")).as_choice(POLICIES)
    authorities = b""
    if policy != "NoClientCert":
        authorities = _read_pem(section, fields, "client_ca_file")
    elif unused := fields.get("client_ca_file") or fields.get("client_allowed_sans"):
        raise unused.make_error(
            "it has no effect; add client_auth_type: RequireAndVerifyClientCert"
        )
    tls = Tls(certificate, key, min_version, max_version, policy, authorities)
    _check_tls(tls, section, fields)
    return tls


def _check_tls(tls: Tls, section: ConfigNode, fields: Fields) -> None:
    try:
        create_server_context(tls)
    except PemError as error:
        if error.part == "certificate":
            certificate, key = fields["cert_file"].as_path(), fields["key_file"].as_path()
            raise section.make_error(f"cannot use {certificate} with {key} {error}") from None
        if error.part == "key":
            raise fields["key_file"].make_error(str(error)) from None
        raise fields["client_ca_file"].make_error(f"cannot use it {error}") from None


def _read_pem(section: ConfigNode, fields: Fields, key: str) -> bytes:
    if key not in fields:
        raise section.make_error(f"{key} is missing; add it")
    path = fields[key].as_path()
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_PEM_BYTES + 1)
    except OSError as error:
        raise fields[key].make_error(
            f"cannot read {path} ({error.strerror}); check the path and mode"
        ) from None
    if len(content) > _MAX_PEM_BYTES:
        raise fields[key].make_error(f"{path} is over {_MAX_PEM_BYTES >> 20} MiB; give a PEM file")
    return content


def _read_hash(value: ConfigNode) -> bytes:
    if not re.fullmatch(_BCRYPT, value.as_text()):  # not quoted in the error: it may be a password
        raise value.make_error(
            "expected a bcrypt hash with a cost of 4 to 18; make one with `htpasswd -nBC 10 USER`"
        )
    return value.as_text().encode()


def _read_headers(section: ConfigNode) -> dict[str, str]:
    fields = section.as_fields(("http2", "headers"))
    if "http2" in fields and fields["http2"].as_boolean():
        raise fields["http2"].make_error("bpfstat does not implement HTTP/2; remove this key")
    headers = fields.get("headers", _EMPTY_NODE).as_fields(_HEADERS)
    for value in headers.values():
        if not (value.as_text().isascii() and value.as_text().isprintable()):
            raise value.make_error(
                "a header must be one line of ASCII; remove the other characters"
            )
    return {name: value.as_text() for name, value in headers.items()}
