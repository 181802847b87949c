"""The collector's main loop: serves the exporter, socket clients and systemd, and reloads."""

import logging
import signal
import time
from argparse import Namespace
from functools import partial

from bpfskel.native import release_free_memory

from .. import logs
from ..config.daemon import Config, load_config
from ..engine.engine import Engine
from ..engine.limits import check_limits
from ..errors import UserError
from ..exporter import protocol
from ..exporter.usage import Usage
from ..ipc.server import SocketServer
from ..ipc.wire import SNAPSHOTS
from ..limits import get_max_descriptors
from ..model.reasons import Reason
from ..model.snapshot import Snapshot
from ..render.messages import list_limitations
from .exporter_process import ExporterProcess, Restarted
from .notify import Notifier
from .profiles import RunningProfiles
from .signals import Signals

log = logging.getLogger(__name__)

STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
# A snapshot's TTL is this multiple of its CPU cost, so scrapes cannot saturate the engine.
_TTL_FACTOR = 4


class Daemon:
    def __init__(
        self,
        args: Namespace,
        config: Config,
        engine: Engine,
        exporter: ExporterProcess,
        clients: SocketServer,
    ) -> None:
        self._args, self._config, self._addresses = args, config, set(_format_addresses(config))
        self._engine, self._exporter, self._clients = engine, exporter, clients
        self._profiles, self._systemd = RunningProfiles(engine), Notifier()
        self._started_at = self._reloaded_at = time.time()
        self._reload_succeeded, self._is_ready = True, False
        self._handle = engine.add(config.measurement)
        self._pending_ids: set[int] | None = None  # ids of initial programs that await a probe
        self._logged_lines: set[str] = set()

    def run(self, signals: Signals) -> None:
        exporter, clients = self._exporter, self._clients
        self._publish_state()
        while not (received := signals.take_received()) & STOP_SIGNALS:
            if signal.SIGHUP in received:
                self._reload()
            if not self._is_ready:
                self._check_readiness()
            self._systemd.run_pending()
            self._serve_exporter()
            clients.run_pending()
            due_at = min(self._systemd.due_at, self._profiles.due_at, exporter.due_at)
            self._engine.wait(min(due_at, clients.due_at), (signals.fd, exporter.fd, *clients.fds))
        self._systemd.notify_stopping()

    def _serve_exporter(self) -> None:
        for request in self._exporter.run_pending():
            match request:
                case protocol.Scrape():
                    start_time = time.thread_time()
                    self._engine.collect()
                    snapshot = self._engine.take_snapshot(self._handle)
                    self._publish(snapshot, (time.thread_time() - start_time) * _TTL_FACTOR)
                    release_free_memory()
                case protocol.StartProfile(request_id, seconds):
                    self._profiles.start(request_id, seconds, self._config.web_enable_pprof)
                case protocol.CancelProfile(request_id):
                    self._profiles.cancel(request_id)
                case Restarted():
                    self._profiles.cancel_all()
                    self._publish(self._engine.take_snapshot(self._handle))
        for profile in self._profiles.pop_finished():
            self._exporter.send(profile)

    def _publish(self, snapshot: Snapshot, ttl_seconds: float = 0.0) -> None:
        reload = self._reloaded_at, self._reload_succeeded
        process = get_max_descriptors(), Usage.read_current_process()
        state = protocol.DaemonState(self._started_at, *reload, *process)
        self._exporter.send(protocol.Publish(SNAPSHOTS.encode(snapshot), state, ttl_seconds))

    def _check_readiness(self) -> None:
        """Ignore programs loaded after start-up, or constant loading would prevent readiness."""
        rows = self._engine.take_snapshot(self._handle).rows
        members = (member for row in rows for member in row.loaded)
        ids = {member.program.id for member in members if member.unprobed is Reason.PENDING}
        self._pending_ids = ids if self._pending_ids is None else ids & self._pending_ids
        if self._pending_ids:
            self._systemd.notify_starting()
        else:
            self._is_ready = True
            self._exporter.mark_ready()
            self._notify_ready()

    def _notify_ready(self) -> None:
        failure = "" if self._reload_succeeded else "; the last reload failed"
        status = f"Serving {' '.join(self._exporter.urls)}{failure}"
        self._exporter.call_when_synced(partial(self._systemd.notify_ready, status))

    def _log_when_synced(self, level: int, message: str) -> None:
        """Log `message` only after the exporter has applied the state that it reports."""
        self._exporter.call_when_synced(partial(log.log, level, "%s", message))

    def _reload(self) -> None:
        if self._is_ready:
            self._systemd.notify_reloading()
        try:
            config = load_config(self._args)
            self._config.web_config_file.check_successor(config.web_config_file)
            self._change_measurement(config)
        except (UserError, OSError) as error:
            self._reload_succeeded = False
            self._publish(self._engine.take_snapshot(self._handle))
            message = f"cannot reload, so the old settings stay: {error}"
            self._log_when_synced(logging.ERROR, message)
        else:
            self._apply_config(config)
        if self._is_ready:
            self._notify_ready()

    def _change_measurement(self, config: Config) -> None:
        check_limits([config.measurement])
        try:
            check_limits([config.measurement, *self._clients.measurements])
        except UserError:
            self._clients.drop_all("this exceeds the limits with the daemon's new settings; retry")
        self._engine.change(self._handle, config.measurement, config.settings)

    def _apply_config(self, config: Config) -> None:
        """Apply the steps of a reload that cannot fail."""
        self._config, self._reloaded_at, self._reload_succeeded = config, time.time(), True
        logs.configure_logging(config.log_level, config.log_format)
        self._exporter.configure(config)
        if set(addresses := _format_addresses(config)) != self._addresses:
            message = "a reload cannot change the listen addresses; restart to use %s"
            log.warning(message, ", ".join(addresses))
        self._publish_state()
        self._log_when_synced(logging.INFO, "reloaded the configuration")

    def _publish_state(self) -> None:
        """Open the socket, publish a snapshot, and log what has changed since the last call."""
        config, exporter = self._config, self._exporter
        self._clients.configure(config.socket, config.socket_group, config.measurement.exclude)
        self._publish(snapshot := self._engine.take_snapshot(self._handle))
        lines = dict.fromkeys(list_limitations(snapshot), logging.WARNING) | self._clients.notes
        lines |= {f"answering {url}": logging.INFO for url in exporter.health_urls}
        lines |= {f"serving {url}": logging.INFO for url in exporter.urls}
        for line, level in lines.items():
            if line not in self._logged_lines:
                self._log_when_synced(level, line)
        self._logged_lines = set(lines)


def _format_addresses(config: Config) -> list[str]:
    health = [f"{config.web_health_address} for health"] if config.web_health_address else []
    return [*map(str, config.web_listen_address), *health]
