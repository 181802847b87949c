"""The typed messages on the daemon's socket. A client sends a request, and reads one reply."""

from msgspec import Struct, defstruct

from ..config.declarations import get_wire_fields
from ..config.selectors import Selector
from ..config.settings import MeasurementConfig, Rule
from ..model.snapshot import Snapshot
from ..text import escape_text
from .wire import Codec, Message

MAX_REQUEST_BYTES = 64 << 10
# The reason follows as plain text, so that any version can show it. The daemon then disconnects.
REFUSAL = b"refused: "

_FIELDS = get_wire_fields(MeasurementConfig)
_QueryFields = defstruct(
    "QueryFields", [(name, wire.type, wire.default) for name, (_, wire) in _FIELDS.items()]
)


class Query(_QueryFields, frozen=True, forbid_unknown_fields=True):  # type: ignore
    """The fields of `MeasurementConfig` that have a `WireField`. A client can set no others."""


def encode_query(config: MeasurementConfig) -> Query:
    return Query(
        **{name: wire.encode(getattr(config, field)) for name, (field, wire) in _FIELDS.items()}
    )


def decode_query(query: Query, forbidden: tuple[Selector, ...]) -> MeasurementConfig:
    """Raise UserError if `query` exceeds a limit. `forbidden` is the daemon's own `exclude`."""
    values = {name: wire.decode(getattr(query, name)) for name, (_, wire) in _FIELDS.items()}
    rule = Rule(values.pop("select"), values.pop("events"))
    rules = (rule,) if rule.selectors else ()
    return MeasurementConfig(rules, forbidden=forbidden, is_client=True, **values)


# Each request calls the `Engine` method of the same name.


class Add(Message, frozen=True):
    query: Query
    enabled: bool


class Remove(Message, frozen=True):
    handle: int


class Enable(Message, frozen=True):
    handle: int
    enabled: bool


class Collect(Message, frozen=True):
    pass


class FindLabels(Message, frozen=True):
    pass


class TakeSnapshot(Message, frozen=True):
    handle: int


Request = Add | Remove | Enable | Collect | FindLabels | TakeSnapshot


class Reply(Struct, frozen=True, array_like=True):
    handle: int = 0
    snapshot: Snapshot | None = None


REQUESTS, REPLIES = Codec[Request](Request, requires_same_version=True), Codec[Reply](Reply)


def format_membership_error(group: str | None) -> str:
    if not group:
        return "only root may use this daemon; ask an administrator to give it --socket-group"
    return (
        f"only root and the group {escape_text(group)} may use the daemon; ask an administrator to "
        "add you to that group, and log in again"
    )
