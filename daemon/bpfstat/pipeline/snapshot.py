"""Builds a measurement's snapshot from its totals and the last collection."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..collectors.base import CollectorStatus, Plan, Readings
from ..collectors.filters import get_filter_cgroups
from ..collectors.functions import FunctionCollector, FunctionReading
from ..collectors.maps import MapCollector, needs_maps
from ..config.settings import MeasurementConfig
from ..model.costs import Costs
from ..model.counters import TIME, Method
from ..model.metrics import Series
from ..model.snapshot import Snapshot
from .attribute import Attribution
from .select_sources.statuses import StatusBuilder


class CollectionResult(NamedTuple):
    """What all measurements' snapshots have in common."""

    plan: Plan
    readings: Readings
    statuses: Mapping[str, CollectorStatus]  # by collector name
    attribution: Attribution | None
    series: Sequence[Series]
    started_at: float  # These two are of the last complete collection.
    duration_seconds: float


def build_snapshot(builder: StatusBuilder, collection: CollectionResult) -> Snapshot:
    measurement, config = builder.measurement, builder.measurement.config
    plan, readings, statuses, *_ = collection
    rows = measurement.store.build_rows(lambda i: builder.build_status(plan.listing.programs[i]))
    methods = {method: statuses.get(method, CollectorStatus()) for method in reversed(Method)}
    methods[Method.PROBE] = _restrict_probe_status(methods[Method.PROBE], config)
    errors = _get_function_errors(builder, collection)
    maps = readings.get_reading(MapCollector) if needs_maps(config) else None
    cgroups = sorted(get_filter_cgroups([config]))
    totals = measurement.cost_totals
    return Snapshot(
        taken_at=collection.started_at,
        collection_seconds=collection.duration_seconds,
        enabled_seconds=measurement.enabled_seconds,
        window_lag=measurement.window_lag,
        rows=rows,
        programs_over_cap=measurement.store.programs_over_cap,
        costs=totals.get_costs(collection.attribution) if config.has_totals else Costs(),
        profile=measurement.build_profile(rows),
        functions={n: {} if n in errors else dict(f) for n, f in measurement.functions.items()},
        function_errors=errors,
        maps=maps and maps.sort_and_cap(config.group_by == "name", config.max_maps),
        maps_unavailable=statuses.get(MapCollector.name, CollectorStatus()).unavailable,
        unmatched=tuple(selector.text for selector in measurement.selection.unmatched),
        missing_cgroups=tuple(str(path) for path in cgroups if not os.path.isdir(path)),
        supported=dict(item for status in methods.values() for item in status.supported.items()),
        overhead={method: status.overhead for method, status in methods.items()},
        run_costs={
            method: status.run_cost for method, status in methods.items() if status.run_cost
        },
        subtracted={
            (method, event): estimate
            for method, status in methods.items()
            for event, estimate in status.subtracted.items()
            if not config.raw
        },
        unavailable={m: status.unavailable for m, status in methods.items() if status.unavailable},
        series=(*collection.series, *(s for status in statuses.values() for s in status.series)),
        online_cpus=plan.cpus.online,
        skipped_cpus=len(plan.settings.skipped_cpus),
        budget=plan.settings.budget,
    )


def _get_function_errors(builder: StatusBuilder, collection: CollectionResult) -> dict[str, str]:
    if reason := collection.statuses.get(FunctionCollector.name, CollectorStatus()).unavailable:
        return dict.fromkeys(builder.measurement.functions, f"function timers are down ({reason})")
    errors = (collection.readings.get_reading(FunctionCollector) or FunctionReading()).errors
    return {name: error for (handle, name), error in errors.items() if handle == builder.handle}


def _restrict_probe_status(status: CollectorStatus, config: MeasurementConfig) -> CollectorStatus:
    """Omit what only other measurements have requested."""
    events = {TIME, *(e.label for rule in config.rules for group in rule.events for e in group)}
    return status._replace(
        unavailable=status.unavailable if config.rules else "",
        supported={event: value for event, value in status.supported.items() if event in events},
        subtracted={event: value for event, value in status.subtracted.items() if event in events},
    )
