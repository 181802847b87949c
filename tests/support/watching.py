"""The engine, in the test's own process."""

import dataclasses
import time

from bpfstat.config.events import parse_events
from bpfstat.config.selectors import parse_selectors
from bpfstat.config.settings import UNLIMITED, MeasurementConfig, Rule, Settings
from bpfstat.engine.local import LocalEngine
from bpfstat.model.counters import RUN_SECONDS, RUNS, CounterKey, CounterKind, Method


def make_measurement_config(*selected, events="", exclude=(), **options):
    """`selected` holds targets, or selectors as text."""
    selectors = parse_selectors(str(getattr(target, "id", target)) for target in selected)
    rules = (Rule(selectors, parse_events([events] if events else [])),) if selected else ()
    return MeasurementConfig(rules, parse_selectors(exclude), **options)


def make_request(*selected, budget=UNLIMITED, interval=0.25, **options):
    """Return `Settings` and a `MeasurementConfig`, splitting `options` by field name."""
    names = options.keys() & {field.name for field in dataclasses.fields(Settings)}
    settings = Settings(interval, budget, **{name: options.pop(name) for name in names})
    return settings, make_measurement_config(*selected, **options)


class Watch(LocalEngine):
    """An engine with one measurement, which is the default `handle` of its methods."""

    def __init__(self, *selected, **options):
        settings, config = make_request(*selected, **options)
        super().__init__(settings)
        self.handle = self.add(config)

    def configure(self, *selected, **options):
        settings, config = make_request(*selected, **options)
        self.change(self.handle, config, settings)

    def take_snapshot(self, handle=None):
        return super().take_snapshot(self.handle if handle is None else handle)

    def get_collector(self, name):
        return next(
            supervisor for supervisor in self._collectors.supervisors if supervisor.name == name
        ).component

    @property
    def probes(self):
        return self.get_collector("probe")._probes if self.get_collector("probe") else {}

    @property
    def programs(self):
        return self._plan.listing.programs

    def get_reason(self, target):
        return next(iter(self.get_row(target).unprobed), None)

    def run_for(self, seconds):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.wait(until=deadline)

    def wait_until(self, condition, seconds=20):
        """Run the engine until `condition` is true, and return the elapsed seconds."""
        started_at = time.monotonic()
        while not condition():
            assert time.monotonic() - started_at < seconds, f"timed out after {seconds} s"
            self.wait()
        return time.monotonic() - started_at

    def wait_until_probed(self, *targets):
        self.wait_until(lambda: all(target.id in self.probes for target in targets))

    def get_rows(self, handle=None):
        self.collect()
        return self.take_snapshot(handle).rows

    def get_row(self, target, handle=None):
        """Collect, and return the row of `target` (a program or a name), or None."""
        if isinstance(target, str):
            rows = [row for row in self.get_rows(handle) if row.identity.name == target]
            return max(rows, key=lambda row: len(row.loaded), default=None)
        return next((row for row in self.get_rows(handle) if row.identity.id == target.id), None)

    def get_counter(self, target, kind, detail=""):
        return self.get_row(target).counters.get(CounterKey(kind, detail))

    def get_run_count(self, target):
        return self.get_counter(target, CounterKind.RUNS)

    def is_probed(self, target):
        return self.get_row(target).method is Method.PROBE


def get_ns_per_run(counters):
    return counters[RUN_SECONDS] * 1e9 / counters[RUNS]


def get_events_per_run(counters, event):
    return (
        counters[CounterKey(CounterKind.EVENTS, event)]
        / counters[CounterKey(CounterKind.EVENT_RUNS, event)]
    )
