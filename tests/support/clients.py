"""A client of the daemon's socket that can send arbitrary requests."""

import socket

from bpfstat.ipc import protocol
from bpfstat.ipc.client import RemoteEngine


class Client(RemoteEngine):
    def __init__(self, daemon):
        assert daemon.url
        super().__init__(str(daemon.socket))

    @property
    def stream(self) -> socket.socket:
        return self._connection.stream

    def add(self, **query):
        return self.call(protocol.Add(protocol.Query(**query), enabled=True)).handle

    def take_snapshot(self, handle):
        self.call(protocol.Collect())
        return self.call(protocol.TakeSnapshot(handle)).snapshot


def frame_message(message):
    return len(message).to_bytes(4) + message
