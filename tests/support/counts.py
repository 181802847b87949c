"""Builds counters like those of a probe."""

from bpfstat.model.counters import TIME, CounterKey, CounterKind


def make_counters(runs, ns, measured=1.0, filter_name="", **events):
    counters = {CounterKey(CounterKind.RUNS): runs, CounterKey(CounterKind.RUN_SECONDS): ns / 1e9}
    events = {label.replace("_", "-"): value for label, value in events.items()}
    for label in (TIME, *events):
        counters[CounterKey(CounterKind.EVENT_RUNS, label)] = runs
        counters[CounterKey(CounterKind.MEASURED_RUNS, label)] = runs * (
            1 if label == TIME else measured
        )
    counters |= {CounterKey(CounterKind.EVENTS, label): value for label, value in events.items()}
    return {key._replace(filter=filter_name): value for key, value in counters.items()}
