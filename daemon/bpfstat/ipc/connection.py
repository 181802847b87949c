"""Carries messages over a Unix stream socket, each prefixed by its length in four bytes."""

import socket
from collections import deque

from bpfskel.closing import Closing

_HEADER_BYTES = 4
_CHUNK_BYTES = 1 << 20


class OversizeError(ConnectionError):
    """The peer has announced a message that is over the limit."""


class Connection(Closing):
    """With a non-blocking socket, a call may transfer only part of a message."""

    def __init__(self, stream: socket.socket, max_bytes: int) -> None:
        self.stream, self._max_bytes = stream, max_bytes
        self._received, self._unsent = bytearray(), deque[memoryview]()

    def close(self) -> None:
        self.stream.close()

    def fileno(self) -> int:
        return self.stream.fileno()

    @property
    def is_sending(self) -> bool:
        return bool(self._unsent)

    @property
    def is_receiving(self) -> bool:
        return bool(self._received)

    def send(self, message: bytes) -> None:
        self._unsent.append(memoryview(len(message).to_bytes(_HEADER_BYTES) + message))
        self.flush()

    def flush(self) -> None:
        while self._unsent:
            try:
                sent_bytes = self.stream.send(self._unsent[0], socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                self._unsent.clear()
                raise
            if remainder := self._unsent.popleft()[sent_bytes:]:
                self._unsent.appendleft(remainder)

    def receive(self) -> bytes | None:
        """Return the next message once it is complete. Later bytes stay in the socket."""
        while missing_bytes := self._count_missing_bytes():
            try:
                chunk = self.stream.recv(min(missing_bytes, _CHUNK_BYTES))
            except BlockingIOError:
                return None
            if not chunk:
                raise ConnectionResetError("the connection has ended")
            self._received += chunk
        message, self._received = bytes(memoryview(self._received)[_HEADER_BYTES:]), bytearray()
        return message

    def _count_missing_bytes(self) -> int:
        if len(self._received) < _HEADER_BYTES:
            return _HEADER_BYTES - len(self._received)
        if (length := int.from_bytes(self._received[:_HEADER_BYTES])) > self._max_bytes:
            raise OversizeError(f"a message is over {self._max_bytes >> 10:,} KiB")
        return _HEADER_BYTES + length - len(self._received)
