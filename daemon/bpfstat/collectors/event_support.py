"""Reports whether this host can count the default events, even if no probe reads them."""

from collections.abc import Collection

from ..config.events import parse_events
from ..config.settings import DEFAULT_EVENTS
from ..model import metrics
from ..model.metrics import Series
from .base import Collector, CollectorStatus, Plan
from .cpu_events import TRANSIENT_ERRNOS, open_event


class EventSupportCollector(Collector[None]):
    name = "event_support"
    _series: tuple[Series, ...] = ()

    def apply_plan(self, plan: Plan) -> Collection[int]:
        if not self._series and plan.cpus.generations:
            series = []
            for event in parse_events([DEFAULT_EVENTS])[0]:
                try:
                    open_event(event, min(plan.cpus.generations)).close()
                    series.append(Series(metrics.EVENT_SUPPORTED, 1, (event.label,)))
                except OSError as error:
                    if error.errno in TRANSIENT_ERRNOS:
                        return ()
                    series.append(Series(metrics.EVENT_SUPPORTED, 0, (event.label,)))
            self._series = tuple(series)
        return ()

    def get_status(self) -> CollectorStatus:
        return CollectorStatus(series=self._series)
