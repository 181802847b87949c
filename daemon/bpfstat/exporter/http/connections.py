"""Limits the descriptors and the memory that clients can hold.

At a limit the least recently used connection is closed, so a new scrape is always accepted.
"""

import asyncio
import logging
import socket
import ssl
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tornado.httpserver import HTTPServer
from tornado.iostream import IOStream, SSLIOStream

from ...errors import RESOURCE_ERRNOS
from ...limits import get_max_connections

log = logging.getLogger(__name__)

MAX_UNSENT_BYTES = 4 << 20  # excluding the newest response
TIMEOUT_SECONDS, _ACCEPT_RETRY_SECONDS = 120.0, 0.1
_STREAM_LIMITS = {"read_chunk_size": 4096, "max_buffer_size": 32768}
_HTTP_LIMITS: dict[str, Any] = {"chunk_size": 4096, "max_header_size": 16384, "max_body_size": 1024}
_HTTP_LIMITS |= {"idle_connection_timeout": TIMEOUT_SECONDS, "body_timeout": TIMEOUT_SECONDS}


class BoundedServer(HTTPServer):
    def initialize(self, *args: Any, **kwargs: Any) -> None:
        super().initialize(*args, **(kwargs | _HTTP_LIMITS))
        self._streams: dict[IOStream, None] = {}  # least recently used first
        self._bodies: dict[IOStream, bytes] = {}
        self.tls: ssl.SSLContext | None = None
        self._accept_failing = False

    def start_accepting(self, *listeners: socket.socket) -> None:
        """Replace `add_sockets`, which busy-loops and logs a traceback whenever accept fails."""
        for listener in listeners:
            asyncio.get_running_loop().add_reader(listener, self._accept, listener)

    def _accept(self, listener: socket.socket) -> None:
        try:
            connection, address = listener.accept()
        except BlockingIOError, ConnectionError:
            return
        except OSError as error:
            if error.errno in RESOURCE_ERRNOS and self._streams:
                return self._close_stream(next(iter(self._streams)))
            if not self._accept_failing:
                log.warning("cannot accept connections (%s); retrying", error.strerror)
            self._accept_failing = True
            # The listener stays readable, so polling it would be a busy loop.
            (loop := asyncio.get_running_loop()).remove_reader(listener)
            loop.call_later(_ACCEPT_RETRY_SECONDS, self.start_accepting, listener)
        else:
            self._accept_failing = False
            self._serve_connection(connection, address)

    def _serve_connection(self, connection: socket.socket, address: tuple[Any, ...]) -> None:
        try:
            if self.tls:
                connection = self.tls.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
        except OSError:  # The client has already reset the connection.
            return connection.close()
        while self._streams and len(self._streams) >= get_max_connections():
            self._close_stream(next(iter(self._streams)))
        stream = (SSLIOStream if self.tls else IOStream)(connection, **_STREAM_LIMITS)
        self._streams[stream] = None
        self.handle_stream(stream, address)

    def on_close(self, server_conn: Any) -> None:
        self._streams.pop(server_conn.stream, None)
        super().on_close(server_conn)

    def mark_used(self, stream: IOStream) -> None:
        if stream in self._streams:
            self._streams[stream] = self._streams.pop(stream)

    @contextmanager
    def track_response(self, stream: IOStream, body: bytes) -> Iterator[None]:
        while self._count_unsent_bytes(exclude=body) > MAX_UNSENT_BYTES:
            self._close_stream(next(s for s, other in self._bodies.items() if other is not body))
        self._bodies[stream] = body
        try:
            yield
        finally:
            self._bodies.pop(stream, None)

    def _count_unsent_bytes(self, exclude: bytes) -> int:
        """Count each body once, because concurrent requests share one."""
        return sum({id(b): len(b) for b in self._bodies.values() if b is not exclude}.values())

    def _close_stream(self, stream: IOStream) -> None:
        self._streams.pop(stream, None)
        self._bodies.pop(stream, None)
        stream.close()
