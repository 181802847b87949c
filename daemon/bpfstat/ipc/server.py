"""Serves the clients of the Unix socket in the engine's thread, without blocking."""

import logging
import math
import select
import time
from contextlib import suppress
from pathlib import Path

from bpfskel.closing import Closing

from .. import __version__
from ..config.selectors import Selector
from ..config.settings import MeasurementConfig
from ..engine.engine import Engine
from ..errors import UserError
from ..limits import MAX_CLIENTS
from ..rate_limiter import CpuRateLimiter
from . import protocol, wire
from .connection import Connection, OversizeError
from .listener import Listener, Peer
from .sessions import ClientSession

log = logging.getLogger(__name__)

MAX_CLIENTS_PER_USER = 8
MAX_HOURS = 24
STALL_SECONDS = 30.0  # to start a measurement, to finish a request, or to read a reply
# All clients together are limited to this share of a CPU, after a burst of CPU seconds.
_MAX_CPU_SHARE, _BURST_SECONDS = 0.2, 10.0
# This keeps one expensive request from delaying the others for long.
_MAX_DELAY_SECONDS = 1.0


class _Client:
    def __init__(self, connection: Connection, session: ClientSession) -> None:
        self.connection, self.session = connection, session
        self._connected_at, self._stalls_at = time.monotonic(), math.inf
        self._ends_at = self._connected_at + MAX_HOURS * 3600
        self.collection_seconds = 0.0  # CPU time

    @property
    def collection_cpu_share(self) -> float:
        return self.collection_seconds / (time.monotonic() - self._connected_at)

    @property
    def deadline(self) -> tuple[float, str]:
        return min(
            (self._ends_at, f"a client may stay for {MAX_HOURS} hours; start it again"),
            (self._stalls_at, f"this client stalled for {STALL_SECONDS:.0f} s; start it again"),
        )

    def update_stall_deadline(self) -> None:
        """Reset the stall timeout only between messages, so slow transfers still time out."""
        is_transferring = self.connection.is_sending or self.connection.is_receiving
        if not is_transferring and self.session.measurements:
            self._stalls_at = math.inf
        else:
            self._stalls_at = min(self._stalls_at, time.monotonic() + STALL_SECONDS)


class SocketServer(Closing):
    """Call `run_pending` when one of `fds` is readable, and at `due_at`."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._epoll = engine, select.epoll()
        self._listener: Listener | None = None
        self._socket_settings: tuple[Path | None, str] | None = None
        self._forbidden: tuple[Selector, ...] = ()
        self._clients: dict[int, _Client] = {}  # by descriptor
        self.notes: dict[str, int] = {}  # the socket's status messages, with log levels
        self._rate_limiter, self._collection_limiter = (
            CpuRateLimiter(_MAX_CPU_SHARE, _BURST_SECONDS, _MAX_DELAY_SECONDS) for _ in range(2)
        )

    def close(self) -> None:
        """The engine closes next, so the clients' measurements need not be removed one by one."""
        for client in self._clients.values():
            _send_refusal(client.connection, "the daemon has stopped; retry after it restarts")
        if self._listener:
            self._listener.close()
        self._epoll.close()

    @property
    def fds(self) -> list[int]:
        return [self._epoll.fileno()] if self._rate_limiter.is_available() else []

    @property
    def due_at(self) -> float:
        if not self._rate_limiter.is_available():
            return self._rate_limiter.available_at
        return min((client.deadline[0] for client in self._clients.values()), default=math.inf)

    @property
    def measurements(self) -> list[MeasurementConfig]:
        return [
            m for client in self._clients.values() for m in client.session.measurements.values()
        ]

    def configure(self, path: Path | None, group: str, forbidden: tuple[Selector, ...]) -> None:
        """A socket that cannot be created is retried at the next call."""
        if (path, group) != self._socket_settings or not (self._listener and self._listener.group):
            self._socket_settings = path, group
            self._open_listener(path, group)
        self._forbidden = forbidden
        for client in list(self._clients.values()):
            if self._listener and self._listener.is_authorized(client.session.peer):
                client.session.set_forbidden(forbidden)
            else:
                self._disconnect(
                    client, "the daemon's new settings no longer admit you; see its log"
                )

    def drop_all(self, reason: str) -> None:
        for client in list(self._clients.values()):
            self._disconnect(client, reason)

    def run_pending(self) -> None:
        """Handle one client's event, so that scrapes are not starved. epoll is round-robin."""
        self._charge_collections()
        if not self._rate_limiter.is_available():
            return
        with self._rate_limiter.measure():
            for fd, _ in self._epoll.poll(0, 1):
                if fd in self._clients:
                    self._serve_client(self._clients[fd])
                elif self._listener:
                    self._accept_client(self._listener)
            for client in list(self._clients.values()):
                deadline, reason = client.deadline
                if time.monotonic() >= deadline:
                    self._disconnect(client, reason)
        for client in self._clients.values():  # Collections for a request are charged already.
            client.session.take_cpu_seconds()

    def _charge_collections(self) -> None:
        """Charge what the engine's own collections have spent on clients since the last call.

        Delaying replies does not reduce that work, so if it alone exceeds the limit, the client
        that causes most of it is disconnected.
        """
        costs = {client: client.session.take_cpu_seconds() for client in self._clients.values()}
        for client, seconds in costs.items():
            client.collection_seconds += seconds
        if total_seconds := sum(costs.values()):
            self._rate_limiter.charge(total_seconds)
            self._collection_limiter.charge(total_seconds)
            if not self._collection_limiter.is_available():
                costliest_client = max(costs, key=lambda client: client.collection_cpu_share)
                self._disconnect(
                    costliest_client,
                    "this measurement takes too much of the daemon's CPU time; select fewer "
                    "programs, or measure as root",
                )

    def _open_listener(self, path: Path | None, group: str) -> None:
        if self._listener:
            self._listener.close()
        self._listener, self.notes = None, {}
        if not path:
            return
        try:
            self._listener = Listener(path, group)
        except (OSError, UserError) as error:
            cause = getattr(error, "strerror", None) or error
            self.notes = {f"cannot listen on {path} ({cause}); see --socket": logging.WARNING}
            return
        self._epoll.register(self._listener.socket, select.EPOLLIN)
        if self._listener.group:
            note = f"root and the group {group} can measure through {path}"
        else:
            note = f"only root can measure through {path}, since there is no group {group}"
        self.notes = {note: logging.INFO}

    def _accept_client(self, listener: Listener) -> None:
        try:
            stream, _ = listener.socket.accept()
        except OSError:
            # Without a free descriptor the listener stays readable, which would be a busy loop.
            self._rate_limiter.charge(math.inf)
            return
        stream.setblocking(False)
        connection, peer = Connection(stream, protocol.MAX_REQUEST_BYTES), Peer.from_socket(stream)
        client_count = sum(c.session.peer.uid == peer.uid for c in self._clients.values())
        if not listener.is_authorized(peer):
            _send_refusal(connection, protocol.format_membership_error(listener.group))
        elif client_count >= MAX_CLIENTS_PER_USER:
            _send_refusal(connection, f"you have {client_count} clients, a user's limit; end one")
        elif len(self._clients) >= MAX_CLIENTS:
            _send_refusal(
                connection, f"the daemon has its limit of {MAX_CLIENTS} clients; try later"
            )
        else:
            client = _Client(connection, ClientSession(self._engine, peer, self._forbidden))
            client.update_stall_deadline()
            self._clients[stream.fileno()] = client
            self._epoll.register(stream, select.EPOLLIN)

    def _serve_client(self, client: _Client) -> None:
        connection = client.connection
        try:
            if connection.is_sending:
                connection.flush()
            elif (message := connection.receive()) is not None:
                connection.send(client.session.handle_request(message))
        except OversizeError as error:
            self._disconnect(client, f"{error}; give fewer selectors")
        except ConnectionError:
            self._disconnect(client)
        except wire.VersionError as error:
            versions = f"this is {error.sender}, and the daemon is bpfstat {__version__}"
            self._disconnect(client, f"{versions}; {error.remedy}")
        except wire.WireError:
            self._disconnect(client, "the daemon cannot read the request; use bpfstat's CLI")
        except (UserError, OSError) as error:
            self._disconnect(client, str(error))
        except Exception:
            log.exception("a request of %s failed", client.session.peer)
            self._disconnect(client, "the daemon met an internal error; see its log")
        else:
            client.update_stall_deadline()
            # The next request waits until this reply is read, which bounds a client's memory.
            self._epoll.modify(
                connection, select.EPOLLOUT if connection.is_sending else select.EPOLLIN
            )

    def _disconnect(self, client: _Client, reason: str = "") -> None:
        del self._clients[client.connection.fileno()]
        self._epoll.unregister(client.connection)
        _send_refusal(client.connection, reason)
        client.session.close()


def _send_refusal(connection: Connection, reason: str) -> None:
    """Send `reason` if that does not block, and close the connection."""
    with connection, suppress(OSError):
        if reason:
            log.debug("refused a client: %s", reason)
            connection.send(protocol.REFUSAL + reason.encode(errors="replace"))
