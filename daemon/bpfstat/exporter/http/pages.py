"""Renders slow responses in a worker thread, so that the event loop still accepts connections."""

import asyncio
import gzip
import re
from collections.abc import Callable, Hashable
from concurrent.futures import Executor, Future
from typing import NamedTuple

from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder
from tornado.web import HTTPError

from ...ipc import wire
from ...model.snapshot import Snapshot
from ...render import pprof
from ...render.landing import render_landing_page
from ..profiles import MAX_REQUESTS, MAX_SECONDS, ProfileRequests

_MAX_PENDING_JOBS = 16
_RATE_SECONDS = 1.0  # The landing page shows the rates over this interval.


class Page(NamedTuple):
    content_type: str
    body: bytes


class PageRenderer:
    def __init__(
        self,
        executor: Executor,
        registry: CollectorRegistry,
        get_snapshot: Callable[[], Snapshot],
        profiles: ProfileRequests,
    ) -> None:
        self._profiles, self._profile_slots = profiles, asyncio.Semaphore(MAX_REQUESTS)
        self._executor, self._registry, self._get_snapshot = executor, registry, get_snapshot
        self._jobs: dict[Hashable, Future[bytes]] = {}
        self._interval_task: asyncio.Task[tuple[Snapshot, Snapshot]] | None = None

    async def render_metrics(self, accept: str, names: frozenset[str], compress: bool) -> Page:
        if wire.MEDIA_TYPE in accept:
            codec = wire.SNAPSHOTS
            body = await self._render(codec, lambda: codec.encode(self._get_snapshot()), compress)
            return Page(wire.MEDIA_TYPE, body)
        encode, content_type = choose_encoder(accept)
        registry = self._registry.restricted_registry(names) if names else self._registry
        body = await self._render((content_type, names), lambda: encode(registry), compress)
        return Page(content_type, body)

    async def render_landing(self, telemetry_path: str, compress: bool) -> Page:
        # Concurrent requests share one pair of snapshots, which bounds the memory that they hold.
        self._interval_task = self._interval_task or asyncio.create_task(self._measure_interval())
        earlier, later = await self._interval_task
        body = await self._render(
            telemetry_path, lambda: render_landing_page(earlier, later, telemetry_path), compress
        )
        return Page("text/html; charset=utf-8", body)

    async def render_profile(self, seconds: str) -> Page:
        if not self._profiles.is_enabled:
            raise HTTPError(404, reason="Not Found: start the daemon with --web.enable-pprof")
        if not (re.fullmatch(r"[0-9]{1,9}", seconds) and 1 <= int(seconds) <= MAX_SECONDS):
            raise HTTPError(400, reason=f"Bad Request: seconds must be from 1 to {MAX_SECONDS}")
        if self._profile_slots.locked():
            raise HTTPError(429)
        async with self._profile_slots:
            profile = await asyncio.wrap_future(self._profiles.submit(int(seconds)))
            if profile.gap:
                raise HTTPError(503, reason="Service Unavailable: no samples; see bpfstat doctor")
            body = await asyncio.wrap_future(self._executor.submit(pprof.encode_profile, profile))
        return Page(pprof.MEDIA_TYPE, body)

    async def _measure_interval(self) -> tuple[Snapshot, Snapshot]:
        try:
            earlier = await asyncio.wrap_future(self._executor.submit(self._get_snapshot))
            await asyncio.sleep(_RATE_SECONDS)
            return earlier, await asyncio.wrap_future(self._executor.submit(self._get_snapshot))
        finally:
            self._interval_task = None

    async def _render(self, key: Hashable, render: Callable[[], bytes], compress: bool) -> bytes:
        """Equal requests share a job until it starts, so no response predates its request."""
        key = key, compress

        def render_body() -> bytes:
            return gzip.compress(render(), compresslevel=1) if compress else render()

        future = self._jobs.get(key)
        if not future or future.running() or future.done():
            if not future and len(self._jobs) >= _MAX_PENDING_JOBS:
                raise HTTPError(429)
            future = self._jobs[key] = self._executor.submit(render_body)
        try:
            return await asyncio.wrap_future(future)
        finally:
            if self._jobs.get(key) is future:
                del self._jobs[key]
