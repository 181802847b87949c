"""The routes, and a request handler for each."""

import asyncio
from dataclasses import dataclass, field
from http.client import responses
from typing import Any, cast

from prometheus_client.exposition import gzip_accepted
from tornado.http1connection import HTTP1Connection
from tornado.httputil import HTTPServerRequest
from tornado.iostream import StreamClosedError
from tornado.routing import Matcher, Rule
from tornado.web import Application, Finish, HTTPError, RequestHandler

from ...config.security import Security
from .. import profiles
from ..snapshots import SnapshotCache
from .connections import TIMEOUT_SECONDS, BoundedServer
from .pages import Page, PageRenderer
from .passwords import PasswordVerifier

_CHUNK_BYTES = 16384
_TEXT_TYPE = "text/plain; charset=utf-8"
_HEADERS = {
    "Server": "bpfstat",
    "Cache-Control": "no-store",
    "Content-Security-Policy": "default-src 'none'; style-src 'unsafe-inline'; img-src data:",
    "X-Content-Type-Options": "nosniff",
}


@dataclass
class HandlerContext(Matcher):
    """The handlers' shared state. It matches `telemetry_path`, which a reload can change."""

    snapshots: SnapshotCache
    pages: PageRenderer
    passwords: PasswordVerifier
    telemetry_path: str = ""
    security: Security = field(default_factory=Security)

    def match(self, request: HTTPServerRequest) -> dict[str, Any] | None:
        return {} if request.path == self.telemetry_path else None


class Handler(RequestHandler):
    """Authenticates every request, and answers 404 for a path without a route."""

    def initialize(self) -> None:
        self.context: HandlerContext = self.settings["context"]
        self.server: BoundedServer = self.settings["server"]
        self.stream = cast(HTTP1Connection, self.request.connection).stream

    def set_default_headers(self) -> None:
        for name, value in {**_HEADERS, **self.settings["context"].security.headers}.items():
            self.set_header(name, value)

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        if status_code == 401:
            self.set_header("WWW-Authenticate", 'Basic realm="bpfstat"')
        elif status_code == 405:
            self.set_header("Allow", "GET, HEAD")
        error = kwargs["exc_info"][1] if "exc_info" in kwargs else None
        reason = error.reason if isinstance(error, HTTPError) else None
        self.set_header("Content-Type", _TEXT_TYPE)
        self.finish(f"{status_code} {reason or responses[status_code]}\n")

    async def prepare(self) -> None:
        security, users, tls = self.context.security, self.context.security.users, self.server.tls
        # A connection from before a reload was accepted under the old TLS settings.
        if self.stream.closed() or getattr(self.stream.socket, "context", None) != tls:
            self.stream.close()
            raise Finish
        if tls and not security.allows_certificate(cast(Any, self.request.get_ssl_certificate())):
            raise HTTPError(403)
        authorization = self.request.headers.get("Authorization", "")
        if users and not await self.context.passwords.verify(users, authorization):
            raise HTTPError(401)
        self.server.mark_used(self.stream)

    async def render_page(self) -> Page:
        raise HTTPError(404)

    async def get(self) -> None:
        """Send the page in chunks, because Tornado copies the data that is passed to `write`."""
        page = await self.render_page()
        self.set_header("Content-Type", page.content_type)
        self.set_header("Content-Length", len(page.body))
        try:
            with self.server.track_response(self.stream, page.body):
                async with asyncio.timeout(TIMEOUT_SECONDS):
                    for start in range(0, len(page.body), _CHUNK_BYTES):
                        self.write(page.body[start : start + _CHUNK_BYTES])
                        await self.flush()
        except StreamClosedError, TimeoutError:
            self.stream.close()

    head = get

    def render_status(self, is_ok: bool, ok_text: str, error_text: str) -> Page:
        self.set_status(200 if is_ok else 503)
        return Page(_TEXT_TYPE, f"{ok_text if is_ok else error_text}\n".encode())

    def negotiate_gzip(self) -> bool:
        """Return whether to compress the response. Raise 503 until the first snapshot arrives."""
        if not self.context.snapshots.has_snapshot:
            raise HTTPError(503)
        self.set_header("Vary", "Accept, Accept-Encoding")
        if compress := gzip_accepted(self.request.headers.get("Accept-Encoding", "")):
            self.set_header("Content-Encoding", "gzip")
        return compress


class HealthHandler(Handler):
    async def render_page(self) -> Page:
        is_healthy = self.context.snapshots.is_healthy
        return self.render_status(is_healthy, "healthy", "the collector loop has stalled")


class ReadinessHandler(Handler):
    async def render_page(self) -> Page:
        return self.render_status(self.context.snapshots.is_ready, "ready", "not ready")


class MetricsHandler(Handler):
    async def render_page(self) -> Page:
        compress, names = self.negotiate_gzip(), frozenset(self.get_query_arguments("name[]"))
        accept = self.request.headers.get("Accept", "")
        return await self.context.pages.render_metrics(accept, names, compress)


class LandingHandler(Handler):
    async def render_page(self) -> Page:
        path = self.context.telemetry_path
        return await self.context.pages.render_landing(path, self.negotiate_gzip())


class ProfileHandler(Handler):
    _profile_task: asyncio.Task[Page] | None = None

    async def render_page(self) -> Page:
        seconds = self.get_query_argument("seconds", str(profiles.DEFAULT_SECONDS))
        self._profile_task = asyncio.create_task(self.context.pages.render_profile(seconds))
        try:
            return await self._profile_task
        except asyncio.CancelledError:  # The client has closed the connection.
            raise Finish from None

    def on_connection_close(self) -> None:
        if self._profile_task:
            self._profile_task.cancel()


def create_server(context: HandlerContext, is_health_only: bool = False) -> BoundedServer:
    rules: list[Any] = [("/-/healthy", HealthHandler), ("/-/ready", ReadinessHandler)]
    if not is_health_only:  # `telemetry_path` may equal a later path, and then takes precedence.
        rules += Rule(context, MetricsHandler), ("/", LandingHandler)
        rules += [(profiles.PATH, ProfileHandler)]
    app = Application(rules, default_handler_class=Handler, log_function=lambda _: None)
    app.settings["context"] = context
    server = app.settings["server"] = BoundedServer(app)
    return server
