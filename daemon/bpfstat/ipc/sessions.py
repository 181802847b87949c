"""Executes one client's requests in the daemon's engine."""

import logging
from collections.abc import Iterable
from dataclasses import replace

from ..config.client_limits import MAX_PROGRAMS
from ..config.selectors import Selector
from ..config.settings import MeasurementConfig
from ..engine.engine import Engine
from ..errors import UserError
from ..text import truncate_list
from . import protocol
from .listener import Peer

log = logging.getLogger(__name__)

MAX_MEASUREMENTS = 2  # `top` has a second one for a profile.
_MAX_LOGGED_SELECTORS = 16


class ClientSession:
    """A client can access only its own measurements, which are removed when it disconnects."""

    def __init__(self, engine: Engine, peer: Peer, forbidden: tuple[Selector, ...]) -> None:
        self._engine, self.peer, self._forbidden = engine, peer, forbidden
        self.measurements: dict[int, MeasurementConfig] = {}  # by handle
        self._charged_seconds: dict[int, float] = {}  # by handle

    def take_cpu_seconds(self) -> float:
        """Return the CPU time that collections have spent on this client since the last call."""
        previous = self._charged_seconds
        self._charged_seconds = {h: self._engine.get_cpu_seconds(h) for h in self.measurements}
        return sum(total - previous.get(h, 0.0) for h, total in self._charged_seconds.items())

    def close(self) -> None:
        while self.measurements:
            self._engine.remove(self.measurements.popitem()[0])

    def set_forbidden(self, forbidden: tuple[Selector, ...]) -> None:
        self._forbidden = forbidden
        for handle, config in self.measurements.items():
            if config.forbidden != forbidden:
                self.measurements[handle] = replace(config, forbidden=forbidden)
                self._engine.change(handle, self.measurements[handle])

    def handle_request(self, message: bytes) -> bytes:
        """Raise UserError to refuse."""
        return protocol.REPLIES.encode(self._execute_request(protocol.REQUESTS.decode(message)))

    def _execute_request(self, request: protocol.Request) -> protocol.Reply:
        engine = self._engine
        if isinstance(request, protocol.Add):
            return protocol.Reply(self._add_measurement(request.query, request.enabled))
        if isinstance(request, protocol.Collect):
            engine.collect()
        elif isinstance(request, protocol.FindLabels):
            engine.find_labels()
        elif request.handle not in self.measurements:
            raise UserError("this client has no such measurement")
        elif isinstance(request, protocol.Enable):
            engine.enable(request.handle, request.enabled)
        elif isinstance(request, protocol.Remove):
            del self.measurements[request.handle]
            engine.remove(request.handle)
        else:
            return self._take_snapshot(request.handle)
        return protocol.Reply()

    def _add_measurement(self, query: protocol.Query, enabled: bool) -> int:
        if len(self.measurements) >= MAX_MEASUREMENTS:
            raise UserError(f"a client has at most {MAX_MEASUREMENTS} measurements; end one first")
        config = protocol.decode_query(query, self._forbidden)
        handle = self._engine.add(config, enabled)
        self.measurements[handle] = config
        log.info("%s %s", self.peer, describe_measurement(config))
        return handle

    def _take_snapshot(self, handle: int) -> protocol.Reply:
        snapshot, config = self._engine.take_snapshot(handle), self.measurements[handle]
        if snapshot.programs_over_cap and config.max_programs == MAX_PROGRAMS:
            raise UserError(f"a client follows at most {MAX_PROGRAMS:,} programs; select fewer")
        return protocol.Reply(handle, snapshot)


def describe_measurement(config: MeasurementConfig) -> str:
    """Describe everything that `config` grants. Only long lists of selectors are abbreviated."""

    def join_selectors(selectors: Iterable[Selector]) -> str:
        return ",".join(truncate_list([s.text for s in selectors], _MAX_LOGGED_SELECTORS))

    selected = join_selectors(selector for rule in config.rules for selector in rule.selectors)
    is_probing = selected and not (config.dry_run or config.profile_stacks)
    events = (event.label for rule in config.rules for group in rule.events for event in group)
    filters = (" ".join(run_filter.text.split()) for run_filter in config.filters.values())
    details = {
        "events": ",".join(events) if is_probing else "",
        "filter": ",".join(filters),
        "cpus": ",".join(map(str, sorted(config.cpus or ()))),
        "without": join_selectors(config.exclude),
    }
    actions = {
        f"profiles {selected or 'all programs'}": config.profile_stacks,
        f"probes {selected}": is_probing,
        "lists the programs": config.dry_run,
        "measures all programs": config.all_programs and not config.dry_run,
        "lists the maps": config.maps,
    }
    action = " and ".join(text for text, is_granted in actions.items() if is_granted)
    parts = (f"{name} {text}" for name, text in details.items() if text)
    return "; ".join((action or "reads the daemon's status", *parts))
