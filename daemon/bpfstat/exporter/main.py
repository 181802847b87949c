"""The exporter's entry point: binds the ports, drops privileges, and then serves.

All imports must precede the drop, because the new user may be unable to read the installation.
"""

import gc
import logging
import os
import signal
import socket
import sys
import threading
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NoReturn

import tornado.platform.asyncio  # noqa: F401 (Tornado imports it on the first connection)

from bpfskel import privileges

from .. import logs
from ..config.addresses import Address
from ..errors import UserError
from ..ipc.connection import Connection
from ..limits import MAX_MESSAGE_BYTES
from . import protocol
from .http.listeners import bind_address
from .http.server import Server
from .profiles import ProfileRequests
from .snapshots import SnapshotCache

log = logging.getLogger(__name__)


class Exporter:
    def __init__(self, connection: Connection) -> None:
        self._connection, self._send_lock = connection, threading.Lock()
        self._cache, self._profiles = SnapshotCache(self._send), ProfileRequests(self._send)
        self._server = Server(self._cache, self._profiles)

    def run(self) -> None:
        config = self._receive()
        assert isinstance(config, protocol.Configure)
        try:
            sockets = [bind_address(address) for address in config.addresses]
            flag = "--web.health-address"
            health = [bind_address(config.health_address, flag)] if config.health_address else []
            self._configure(config)
            _drop_privileges()
        except UserError as error:
            return self._send(protocol.StartupFailed(str(error)))
        bound = (tuple(Address(*s.getsockname()[:2]) for s in group) for group in sockets + health)
        self._send(protocol.Listening(tuple(bound)))
        self._server.start([*chain(*sockets)], [*chain(*health)])
        gc.freeze()
        while True:
            self._handle_message(self._receive())

    def _handle_message(self, message: protocol.ToExporter) -> None:
        match message:
            case protocol.Configure():
                self._configure(message)
            case protocol.Heartbeat(is_ready):
                self._cache.record_heartbeat(is_ready)
                self._send(protocol.HeartbeatAck())
            case protocol.Publish():
                self._cache.publish(message)
            case protocol.ProfileDone():
                self._profiles.finish(message)

    def _configure(self, message: protocol.Configure) -> None:
        logs.configure_logging(message.log_level, message.log_format)
        self._server.configure(message.telemetry_path, message.security)
        self._profiles.is_enabled = message.enable_pprof

    def _receive(self) -> protocol.ToExporter:
        return protocol.TO_EXPORTER.decode(self._connection.receive() or b"")

    def _send(self, message: protocol.ToCollector) -> None:
        with self._send_lock, suppress(ConnectionError):  # `_receive` fails too.
            self._connection.send(protocol.TO_COLLECTOR.encode(message))


def _drop_privileges() -> None:
    try:
        privileges.drop_privileges()
    except OSError as error:
        raise UserError(
            f"the exporter cannot drop its privileges ({error.strerror}); allow the system "
            "calls capset and prctl"
        ) from None
    if os.geteuid() == 0:
        log.warning("the exporter has no capabilities, but runs as root; grant SETUID and SETGID")


def main() -> NoReturn:
    """Exit as soon as the collector does, so that no scrape returns a stale snapshot."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    gc.set_threshold(50_000)
    exit_status = 1
    try:
        with suppress(OSError):
            Path("/proc/self/comm").write_text("bpfstat-export")
        Exporter(Connection(socket.socket(fileno=int(sys.argv[1])), MAX_MESSAGE_BYTES)).run()
    except ConnectionError:
        exit_status = 0
    except Exception:
        log.exception("the exporter has failed")
    finally:
        os._exit(exit_status)
