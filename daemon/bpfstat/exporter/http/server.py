"""Runs the server in at most three threads: event loop, rendering and password verification."""

import asyncio
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from prometheus_client import CollectorRegistry

from ...config.security import Security
from ...config.tls import create_server_context
from ..daemon_metrics import DaemonCollector
from ..profiles import ProfileRequests
from ..snapshots import SnapshotCache
from .handler import HandlerContext, create_server
from .pages import PageRenderer
from .passwords import PasswordVerifier


class Server:
    """Serves from `start` until the process exits."""

    def __init__(self, snapshots: SnapshotCache, profiles: ProfileRequests) -> None:
        registry = CollectorRegistry()
        registry.register(DaemonCollector(snapshots))
        pages = PageRenderer(ThreadPoolExecutor(1), registry, snapshots.get_snapshot, profiles)
        self._context = HandlerContext(snapshots, pages, PasswordVerifier(ThreadPoolExecutor(1)))
        self._main = create_server(self._context)
        self._health = create_server(replace(self._context), is_health_only=True)  # no TLS, auth
        self._loop = asyncio.new_event_loop()

    def configure(self, telemetry_path: str, security: Security) -> None:
        tls = create_server_context(security.tls) if security.tls else None

        async def apply_config() -> None:
            self._context.telemetry_path, self._context.security = telemetry_path, security
            self._main.tls = tls

        if self._loop.is_running():
            asyncio.run_coroutine_threadsafe(apply_config(), self._loop).result()
        else:
            self._loop.run_until_complete(apply_config())

    def start(self, sockets: Sequence[socket.socket], health: Sequence[socket.socket]) -> None:
        self._loop.call_soon(self._main.start_accepting, *sockets)
        self._loop.call_soon(self._health.start_accepting, *health)
        threading.Thread(target=self._loop.run_forever, name="web", daemon=True).start()
        asyncio.run_coroutine_threadsafe(asyncio.sleep(0), self._loop).result()  # Await the loop.
