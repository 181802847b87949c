"""The HTTP server's TLS and passwords, as file contents: the exporter may not read the files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..errors import UserError


@dataclass(frozen=True)
class Tls:
    certificate: bytes  # This, the key and the authorities are PEM.
    key: bytes = field(repr=False)
    min_version: str  # These three are named as in the file.
    max_version: str
    client_auth_type: str
    authorities: bytes


@dataclass(frozen=True)
class Security:
    tls: Tls | None = None
    allowed_names: frozenset[str] = frozenset()  # The client's certificate must have one.
    users: Mapping[bytes, bytes] = field(default_factory=dict)  # The values are bcrypt hashes.
    headers: Mapping[str, str] = field(default_factory=dict)

    def check_successor(self, other: Security) -> None:
        """Refuse a reload that drops a protection, because a truncated file is still valid."""
        if removed := self._protections - other._protections:
            raise UserError(
                f"the web configuration would switch off {' and '.join(sorted(removed))}; "
                "fix it, or restart if that is meant"
            )

    def allows_certificate(self, certificate: Mapping[str, Any] | None) -> bool:
        names = {name for _, name in (certificate or {}).get("subjectAltName", ())}
        return not self.allowed_names or bool(names & self.allowed_names)

    @property
    def _protections(self) -> set[str]:
        enabled = {
            "TLS": self.tls,
            "client certificates": self.tls and self.tls.client_auth_type.startswith("Require"),
            "passwords": self.users,
        }
        return {name for name in enabled if enabled[name]}
