"""The limits on what all measurements of one engine may request together."""

from ..collectors.accumulators import get_max_counters
from ..collectors.filters import MAX_CGROUPS, get_filter_cgroups
from ..collectors.probes.counters import MAX_EVENTS
from ..config.event import Event, EventSource
from ..config.settings import MeasurementConfig
from ..errors import UserError


def check_limits(measurements: list[MeasurementConfig]) -> None:
    """Raise UserError unless one engine can run all of these."""
    events: dict[str, Event] = {}
    for rule in (rule for measurement in measurements for rule in measurement.rules):
        counters = {e.label: e for g in rule.events for e in g if e.source is EventSource.COUNTER}
        if len(counters) > get_max_counters():
            raise UserError(f"a probe reads at most {get_max_counters()} counters; ask for fewer")
        for label, event in counters.items():
            if events.setdefault(label, event).encodings != event.encodings:
                raise UserError(f"two different events have the name {label!r}; rename one")
    if len(events) > MAX_EVENTS:
        raise UserError(f"more than {MAX_EVENTS} different events; ask for fewer")
    if len(get_filter_cgroups(measurements)) > MAX_CGROUPS:
        raise UserError(f"filters name more than {MAX_CGROUPS} cgroups; use fewer")
