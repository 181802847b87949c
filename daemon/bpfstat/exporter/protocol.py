"""The messages between the collector and the exporter.

The exporter can request only a snapshot or a profile of the daemon's own measurement.
"""

from msgspec import Struct

from ..config.addresses import Address
from ..config.security import Security
from ..ipc.wire import Codec, Message
from ..model.profile import Profile
from .usage import Usage

MAX_REQUEST_BYTES = 64 << 10


class Configure(Message, frozen=True):
    """Sent first, and on each reload. Only the addresses of the first message are bound."""

    addresses: tuple[Address, ...]
    health_address: Address | None
    telemetry_path: str
    security: Security
    enable_pprof: bool
    log_level: str
    log_format: str


class Heartbeat(Message, frozen=True):
    is_ready: bool


class DaemonState(Struct, frozen=True, array_like=True):
    started_at: float = 0.0
    reloaded_at: float = 0.0
    reload_succeeded: bool = True
    max_fds: int = 0
    usage: Usage = Usage()


class Publish(Message, frozen=True):
    snapshot: bytes  # stored encoded, which needs a tenth of the memory
    state: DaemonState
    ttl_seconds: float  # how long the snapshot may be reused for scrapes


class ProfileDone(Message, frozen=True):
    request_id: int
    profile: Profile


class Listening(Message, frozen=True):
    """The bound addresses for each requested address. The health address is last."""

    addresses: tuple[tuple[Address, ...], ...]


class StartupFailed(Message, frozen=True):
    reason: str


class HeartbeatAck(Message, frozen=True):
    """The reply to `Heartbeat`. It acknowledges all earlier messages."""


class Scrape(Message, frozen=True):
    pass


class StartProfile(Message, frozen=True):
    request_id: int
    seconds: int


class CancelProfile(Message, frozen=True):
    request_id: int


ToExporter = Configure | Heartbeat | Publish | ProfileDone
ToCollector = Listening | StartupFailed | HeartbeatAck | Scrape | StartProfile | CancelProfile

TO_EXPORTER, TO_COLLECTOR = Codec[ToExporter](ToExporter), Codec[ToCollector](ToCollector)
