"""A proxy for the daemon's engine, for unprivileged processes."""

import grp
import math
import os
import select
import socket
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NoReturn

from bpfskel.closing import Closing

from ..config.settings import MeasurementConfig
from ..errors import UserError
from ..limits import MAX_MESSAGE_BYTES
from ..model.snapshot import Snapshot
from ..text import escape_text
from . import protocol
from .connection import Connection, OversizeError

_TIMEOUT_SECONDS = 120


class RemoteEngine(Closing):
    """Has the methods of `Engine`. The daemon removes its measurements when the socket closes."""

    def __init__(self, path: str) -> None:
        self._path = escape_text(path)
        self._connection = Connection(socket.socket(socket.AF_UNIX), MAX_MESSAGE_BYTES)
        try:
            self._connection.stream.connect(path)
        except OSError as error:
            self.close()
            raise UserError(_format_connect_error(path, error)) from None
        self._connection.stream.settimeout(_TIMEOUT_SECONDS)

    def close(self) -> None:
        self._connection.close()

    def add(self, config: MeasurementConfig, enabled: bool = True) -> int:
        return self.call(protocol.Add(protocol.encode_query(config), enabled)).handle

    def change(self, handle: int, config: MeasurementConfig) -> NoReturn:
        """Only the timing of functions changes a command's measurement."""
        raise UserError("the daemon times no functions for a client; run as root, without --socket")

    def remove(self, handle: int) -> None:
        self.call(protocol.Remove(handle))

    def enable(self, handle: int, enabled: bool) -> None:
        self.call(protocol.Enable(handle, enabled))

    def collect(self) -> None:
        self.call(protocol.Collect())

    def find_labels(self) -> None:
        self.call(protocol.FindLabels())

    def take_snapshot(self, handle: int) -> Snapshot:
        return self.call(protocol.TakeSnapshot(handle)).snapshot or Snapshot()

    def wait(self, until: float = math.inf, wake_on: Collection[int] = ()) -> list[int]:
        """Return the readable descriptors, or raise the daemon's reason for disconnecting."""
        timeout = None if until == math.inf else max(until - time.monotonic(), 0)
        daemon_fd = self._connection.fileno()
        ready = select.select([daemon_fd, *wake_on], [], [], timeout)[0]
        if daemon_fd in ready:
            self._receive()
        return [fd for fd in ready if fd in wake_on]

    def call(self, request: protocol.Request) -> protocol.Reply:
        return protocol.REPLIES.decode(self.send_request(protocol.REQUESTS.encode(request)))

    def send_request(self, request: bytes) -> bytes:
        with suppress(OSError):  # The daemon may have sent a refusal before it disconnected.
            self._connection.send(request)
        return self._receive()

    def _receive(self) -> bytes:
        try:
            reply = self._connection.receive() or b""
        except OversizeError as error:
            raise UserError(f"{error} from {self._path}; check --socket, or select less") from None
        except OSError as error:
            cause = "has stopped answering" if isinstance(error, TimeoutError) else "has gone"
            raise UserError(f"the daemon at {self._path} {cause}; see its log") from None
        if reply.startswith(protocol.REFUSAL):
            lines = reply.removeprefix(protocol.REFUSAL).decode(errors="replace").split("\n")
            raise UserError("\n".join(map(escape_text, lines)))
        return reply


def _format_connect_error(path: str, error: OSError) -> str:
    if isinstance(error, PermissionError):
        return protocol.format_membership_error(_get_socket_group(path))
    return (
        f"no daemon answers at {escape_text(path)} ({error.strerror or error}); ask an "
        "administrator to start bpfstat's service, or run as root or with CAP_SYS_ADMIN"
    )


def _get_socket_group(path: str) -> str | None:
    try:
        status = os.stat(path)
        return grp.getgrgid(status.st_gid).gr_name if status.st_mode & 0o060 else None
    except OSError, KeyError:
        return "of its socket"
