"""Starts the exporter process, exchanges messages with it, and restarts it when it fails.

The exporter is exposed to the network, so the collector treats it as untrusted, and blocks on it
only at start-up and at exit.
"""

import logging
import math
import os
import select
import socket
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress

from bpfskel.closing import Closing

from ..config.addresses import Address
from ..config.daemon import Config
from ..errors import UserError
from ..exporter import protocol
from ..ipc.connection import Connection

log = logging.getLogger(__name__)

_HEARTBEAT_SECONDS, _MAX_MISSED_HEARTBEATS = 5.0, 6
_START_TIMEOUT_SECONDS, _EXIT_TIMEOUT_SECONDS, _EXIT_POLL_SECONDS = 120.0, 2.0, 0.02
_MIN_DELAY_SECONDS, _MAX_DELAY_SECONDS = 0.1, 30.0  # before a restart
# Other environment variables may contain root's secrets.
_ENV_PREFIXES = ("PYTHON", "LANG", "LC_", "TZ", "LD_", "OPENSSL_", "JOURNAL_STREAM")


class Restarted:
    """The exporter has restarted: it needs a snapshot, and its profile requests are void."""


Request = protocol.Scrape | protocol.StartProfile | protocol.CancelProfile | Restarted


class ExporterProcess(Closing):
    """Call `run_pending` when `fd` is readable, and at `due_at`."""

    def __init__(self, config: Config) -> None:
        self._config, self._epoll = config, select.epoll()
        self._addresses = config.web_listen_address, config.web_health_address
        self._bound: tuple[tuple[Address, ...], ...] = ()
        self._running: tuple[subprocess.Popen[bytes], Connection] | None = None
        # A killed process that is not yet reaped, its failure reason, and the deadline for reaping.
        self._exiting: tuple[subprocess.Popen[bytes], str, float] | None = None
        self._callbacks = deque[Callable[[], None]]()  # one for each unanswered heartbeat
        self._requests: list[Request] = []
        self._is_ready, self._unacked_count, self._failure = False, 0, ""
        self._delay, self._started_at, self.due_at = _MIN_DELAY_SECONDS, 0.0, math.inf
        self.fd = self._epoll.fileno()
        self._start_process()

    def close(self) -> None:
        self._kill_process("")
        if self._exiting:
            with suppress(subprocess.TimeoutExpired):
                self._exiting[0].wait(_EXIT_TIMEOUT_SECONDS)
        self._epoll.close()

    @property
    def urls(self) -> list[str]:
        scheme = "https" if self._config.web_config_file.tls else "http"
        bound = (address for group in self._bound[: len(self._addresses[0])] for address in group)
        return [f"{scheme}://{address}{self._config.web_telemetry_path}" for address in bound]

    @property
    def health_urls(self) -> list[str]:
        bound = (address for group in self._bound[len(self._addresses[0]) :] for address in group)
        return [f"http://{address}/-/healthy" for address in bound]

    def wait_until_listening(self) -> None:
        """Raise UserError if the first exporter cannot serve."""
        self._send_heartbeat()
        deadline = time.monotonic() + _START_TIMEOUT_SECONDS
        while self._running and self._callbacks and (timeout := deadline - time.monotonic()) > 0:
            self._epoll.poll(timeout)
            self._exchange_messages()
        if not (self._running and self._bound):
            raise UserError(self._failure or "the exporter failed to start; see the log above")

    def configure(self, config: Config) -> None:
        self._config = config
        self.send(self._build_configure_message())

    def mark_ready(self) -> None:
        """The next heartbeat, such as that of `call_when_synced`, sends the flag."""
        self._is_ready = True

    def call_when_synced(self, callback: Callable[[], None]) -> None:
        """Call `callback` once the exporter has handled all messages so far, or has failed."""
        if self._running:
            self._callbacks.append(callback)
            self.send(protocol.Heartbeat(self._is_ready))
        else:
            callback()

    def send(self, message: protocol.ToExporter) -> None:
        if self._running:
            with suppress(OSError):  # The next read fails too.
                self._running[1].send(protocol.TO_EXPORTER.encode(message))
            self._update_poll_mask()

    def run_pending(self) -> Iterator[Request]:
        self._exchange_messages()
        if time.monotonic() >= self.due_at:
            if self._exiting:
                self._reap_process(*self._exiting)
            elif not self._running:
                self._restart_process()
            elif self._unacked_count >= _MAX_MISSED_HEARTBEATS:
                self._handle_failure("it has stopped answering")
            else:
                self._send_heartbeat()
        while self._requests:
            yield self._requests.pop(0)

    def _send_heartbeat(self) -> None:
        self._unacked_count += 1
        self.due_at = time.monotonic() + _HEARTBEAT_SECONDS
        self.call_when_synced(lambda: None)

    def _exchange_messages(self) -> None:
        """Receive at most one message, so that a high message rate cannot stall the engine."""
        if not self._running:
            return
        connection = self._running[1]
        try:
            with suppress(ConnectionError):  # Messages sent before its exit are still readable.
                connection.flush()
            self._update_poll_mask()
            if not connection.is_sending and (message := connection.receive()) is not None:
                self._handle_message(protocol.TO_COLLECTOR.decode(message))
        except OSError, UserError:
            self._handle_failure("")

    def _handle_message(self, message: protocol.ToCollector) -> None:
        if isinstance(message, protocol.HeartbeatAck):
            self._unacked_count = 0
            if self._callbacks:
                self._callbacks.popleft()()
        elif isinstance(message, protocol.StartupFailed):
            self._failure = message.reason
            self._handle_failure(message.reason)
        elif not isinstance(message, protocol.Listening):
            self._requests.append(message)
        elif not self._bound:
            self._bound = message.addresses
            # A restarted exporter binds the same ports, including those that the kernel assigned.
            addresses, health = self._addresses
            pairs = zip(filter(None, (*addresses, health)), self._bound, strict=True)
            resolved = [address._replace(port=bound[0].port) for address, bound in pairs]
            self._addresses = tuple(resolved[: len(addresses)]), health and resolved[-1]

    def _update_poll_mask(self) -> None:
        """Stop reading while a message is unsent, so that the send queue stays bounded."""
        if self._running:
            mask = select.EPOLLOUT if self._running[1].is_sending else select.EPOLLIN
            self._epoll.modify(self._running[1], mask)

    def _build_configure_message(self) -> protocol.Configure:
        config, (addresses, health) = self._config, self._addresses
        web = config.web_telemetry_path, config.web_config_file, config.web_enable_pprof
        return protocol.Configure(addresses, health, *web, config.log_level, config.log_format)

    def _start_process(self) -> None:
        """Use a new interpreter, because the collector's memory contains kernel addresses."""
        parent_socket, child_socket = socket.socketpair()
        with child_socket:
            command = [sys.executable, "-sP", "-m", "bpfstat.exporter", str(child_socket.fileno())]
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[child_socket.fileno()],
                cwd="/",
                env=_build_environment(),
                start_new_session=True,  # prevents input injection into root's terminal
            )
        parent_socket.setblocking(False)
        self._running = process, Connection(parent_socket, protocol.MAX_REQUEST_BYTES)
        self._started_at, self._unacked_count = time.monotonic(), 0
        self._epoll.register(parent_socket, select.EPOLLIN)
        self.send(self._build_configure_message())

    def _restart_process(self) -> None:
        try:
            self._start_process()
        except OSError as error:
            self._schedule_restart(f"it cannot be started ({error.strerror})")
        else:
            self._requests = [Restarted()]
            self._send_heartbeat()

    def _handle_failure(self, reason: str) -> None:
        self._kill_process(reason)
        self.due_at = time.monotonic()
        if self.due_at > self._started_at + 2 * _MAX_DELAY_SECONDS:
            self._delay = _MIN_DELAY_SECONDS
        while self._callbacks:  # The next exporter starts with the current configuration.
            self._callbacks.popleft()()

    def _kill_process(self, reason: str) -> None:
        """Without CAP_KILL, the exporter still exits when it reads EOF on the connection."""
        if self._running:
            (process, connection), self._running = self._running, None
            connection.close()
            with suppress(PermissionError):
                process.kill()
            self._exiting = process, reason, time.monotonic() + _EXIT_TIMEOUT_SECONDS

    def _reap_process(self, process: subprocess.Popen[bytes], reason: str, deadline: float) -> None:
        if (status := process.poll()) is None and time.monotonic() < deadline:
            self.due_at = time.monotonic() + _EXIT_POLL_SECONDS
        else:
            self._exiting = None
            cause = f"signal {-status}" if status and status < 0 else f"status {status or 0}"
            self._schedule_restart(reason or f"it ended with {cause}")

    def _schedule_restart(self, reason: str) -> None:
        log.error("restarting the exporter in %.1f s: %s", self._delay, reason)
        self.due_at = time.monotonic() + self._delay
        self._delay = min(2 * self._delay, _MAX_DELAY_SECONDS)


def _build_environment() -> dict[str, str]:
    """Pass on `sys.path`, so that both processes run the same code."""
    prefixes = _ENV_PREFIXES[1:] if sys.flags.ignore_environment else _ENV_PREFIXES
    inherited = {name: value for name, value in os.environ.items() if name.startswith(prefixes)}
    return inherited | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
