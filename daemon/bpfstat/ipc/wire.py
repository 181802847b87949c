"""The wire format: a value as MessagePack, laid out by its type.

A message is `MAGIC`, then an array of the sender's version, the type's checksum and the value.
The checksum covers nested types, so a change to any field is a new version of the format.
"""

import zlib
from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from functools import cache
from typing import Any, get_args, get_type_hints

from msgspec import DecodeError, Raw, Struct, msgpack, to_builtins

from .. import __version__
from ..errors import UserError
from ..limits import MAX_MESSAGE_BYTES
from ..model.snapshot import Snapshot
from ..text import escape_text

MEDIA_TYPE = "application/vnd.bpfstat.snapshot+msgpack"
MAGIC = b"bpfstat\0"


class WireError(UserError):
    """A message cannot be decoded. `cause` and `remedy` refer to the daemon that sent it."""

    def __init__(self, cause: str, remedy: str) -> None:
        super().__init__(f"{cause}; {remedy}")
        self.cause, self.remedy = cause, remedy


class VersionError(WireError):
    def __init__(self, version: str) -> None:
        build = "another build of " * (version == __version__)
        self.sender = f"{build}bpfstat {escape_text(version[:40])}"
        super().__init__(
            f"the daemon is {self.sender}, whose messages this bpfstat {__version__} cannot read",
            "install the same version on both sides, and restart the daemon",
        )


class Message(Struct, frozen=True, tag=True, array_like=True):
    """A member of a union, which is tagged with the name of its class."""


class Codec[T]:
    """Encodes and decodes the values of one type, which may be a union of `Message`s."""

    def __init__(self, value_type: Any, requires_same_version: bool = False) -> None:
        self._type, self._requires_same_version = value_type, requires_same_version

    def encode(self, value: T) -> bytes:
        message = __version__, compute_checksum(self._type), value
        try:
            return MAGIC + msgpack.encode(message, enc_hook=_to_builtin)
        except UnicodeEncodeError:
            # MessagePack strings must be UTF-8, and names from the kernel or the user need not be.
            builtins = to_builtins(message, builtin_types=[bytes], enc_hook=_to_builtin)
            return MAGIC + msgpack.encode(_escape_strings(builtins))

    def decode(self, message: bytes) -> T:
        """Decode a message, or raise `WireError`."""
        if len(message) > MAX_MESSAGE_BYTES:
            cause = f"the answer is over {MAX_MESSAGE_BYTES >> 20} MiB"
            raise WireError(cause, "give the daemon --group-by name")
        if not message.startswith(MAGIC):
            raise WireError("the answer is not from bpfstat", "check the address")
        try:
            envelope = memoryview(message)[len(MAGIC) :]
            version, checksum, body = msgpack.decode(envelope, type=tuple[str, int, Raw])
            is_wrong_version = self._requires_same_version and version != __version__
            if is_wrong_version or checksum != compute_checksum(self._type):
                raise VersionError(version)
            value: T = msgpack.decode(body, type=self._type)
        except (DecodeError, UnicodeDecodeError, RecursionError) as error:
            cause = f"the answer is truncated or damaged: {escape_text(str(error)[:100])}"
            raise WireError(cause, "try again, and see the daemon's log") from error
        return value


SNAPSHOTS = Codec[Snapshot](Snapshot)


@cache
def compute_checksum(root_type: Any) -> int:
    """Return a checksum of the field names, field types and enum values under a type."""

    def describe_type(hint: Any) -> object:
        if arguments := get_args(hint):
            return [*map(describe_type, arguments)]
        if is_dataclass(hint) or hasattr(hint, "_fields"):
            return {name: describe_type(t) for name, t in get_type_hints(hint).items()}
        if isinstance(hint, type) and issubclass(hint, Struct):
            return hint.__name__, {k: describe_type(t) for k, t in get_type_hints(hint).items()}
        if isinstance(hint, type) and issubclass(hint, Enum):
            return [member.value for member in hint]
        return repr(hint)

    return zlib.crc32(repr(describe_type(root_type)).encode())


def _to_builtin(value: Any) -> object:
    """Convert types that msgspec lacks: mappings other than dict, and NumPy's scalars."""
    return dict(value) if isinstance(value, Mapping) else value.item()


def _escape_strings(value: object) -> object:
    if isinstance(value, dict):
        return {_escape_strings(key): _escape_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return tuple(map(_escape_strings, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value
