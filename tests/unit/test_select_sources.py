"""Selection of the measurement method for each counter, with synthetic readings."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.collectors.probes.collector import ProbeReading
from bpfstat.collectors.probes.views import ProbeState
from bpfstat.collectors.statistics.collector import Observation, StatisticsReading
from bpfstat.discover.listing import Listing
from bpfstat.model.counters import CPU_SECONDS, RUN_SECONDS, RUNS, SAMPLES, TIME, Method
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Estimate
from bpfstat.pipeline.classify import ClassifiedSamples, Hits
from bpfstat.pipeline.select_sources.selector import SourceSelector

RUN_COST, OVERHEAD = 80e-9, Estimate(40, 2)


class Host:
    """Program ids start at 1. `callers` maps each callee id to its caller ids."""

    def __init__(self, *program_types, callers=(), sleepable=False):
        programs = [Program(i, "p", k, sleepable=sleepable) for i, k in enumerate(program_types, 1)]
        self.programs, self._callers = {p.id: p for p in programs}, dict(callers)
        self.selector = SourceSelector(self)

    def get_callers(self, program_id):
        return frozenset(self._callers.get(program_id, ()))

    def is_tail_called(self, program_id):
        return program_id in self._callers

    def advance_second(self, counted=(), sampled=(), coverage=1.0, probes=None):
        """`counted` maps ids to (runs, seconds); `sampled` maps ids to seconds, or is None."""
        counted, samples = dict(counted), None
        if sampled is not None:
            ids, seconds = np.array(list(dict(sampled).items())).reshape(-1, 2).T
            samples = ClassifiedSamples(
                {TIME: Hits(ids.astype(np.intp), np.zeros(len(ids), np.intp), seconds * 1e9)}
            )
        observations = [
            Observation(i, *totals, coverage, 1 / coverage) for i, totals in counted.items()
        ]
        rates = [{i: totals[index] / coverage for i, totals in counted.items()} for index in (0, 1)]
        statistics = StatisticsReading(
            observations,
            {},
            coverage,
            coverage < 1,
            coverage < 1,
            *rates,
            RUN_COST,
            OVERHEAD,
            OVERHEAD,
        )._replace(slowdown=sum(rates[0].values()) * RUN_COST)
        self.selector.update_readings(
            Listing(self.programs, {}, added=self.programs.values()), samples, statistics, probes
        )
        return self.selector.get_deltas(0, raw=False)

    def get_status(self, program_id):
        return self.selector.get_status(self.programs[program_id], 0, raw=False)


def get_cpu_seconds(deltas):
    return {
        program_id: counters[CPU_SECONDS]
        for program_id, counters in deltas.items()
        if CPU_SECONDS in counters
    }


@pytest.mark.parametrize(
    ("program_type", "sleepable", "sampled", "source"),
    [
        ("xdp", False, {}, Method.SAMPLE),
        ("ext", False, {}, Method.SAMPLE),
        ("kprobe", False, {}, Method.KERNEL),
        ("tracing", True, {}, Method.SAMPLE),
        ("xdp", False, None, Method.KERNEL),
        ("tracing", True, None, None),
        ("ext", False, None, None),
    ],
)
def test_cpu_time_comes_from_the_method_that_can_measure_it(
    program_type, sleepable, sampled, source
):
    host = Host(program_type, sleepable=sleepable)
    deltas = host.advance_second({1: (10, 0.5)}, None if sampled is None else {1: 0.25})
    assert host.get_status(1).sources.cpu is source
    assert (
        get_cpu_seconds(deltas).get(1)
        == {Method.SAMPLE: 0.25, Method.KERNEL: 0.5, None: None}[source]
    )


def test_a_tracing_chains_run_time_is_distributed_by_samples():
    host = Host("kprobe", "kprobe", "kprobe", callers={2: [1], 3: [2]})
    deltas = host.advance_second({1: (1000, 0.4)}, {2: 0.05, 3: 0.15})
    assert get_cpu_seconds(deltas) == pytest.approx({2: 0.1, 3: 0.3})
    assert [host.get_status(program_id).sources for program_id in (1, 2)] == [
        (Method.KERNEL, Method.SAMPLE),
        (None, Method.SAMPLE),
    ]
    assert get_cpu_seconds(host.advance_second({1: (10, 0.004)})) == pytest.approx(
        {2: 0.001, 3: 0.003}
    )


def test_the_entry_program_gets_the_time_of_a_chain_without_samples():
    host = Host("tracing", "tracing", callers={2: [1]})
    assert get_cpu_seconds(host.advance_second({1: (1000, 0.4)})) == {1: 0.4}
    assert host.get_status(2).sources == (None, None)


SECONDS = st.floats(0.001, 1)


@given(SECONDS, SECONDS, st.dictionaries(st.integers(1, 5), SECONDS))
def test_chains_that_share_callees_add_up_to_their_run_time(first, second, sampled):
    host = Host(*["tracepoint"] * 5, callers={3: [1, 2, 4], 4: [2, 3], 5: [4]})
    deltas = host.advance_second({1: (10, first), 2: (10, second)}, sampled)
    assert sum(get_cpu_seconds(deltas).values()) == pytest.approx(first + second)


def test_no_run_is_counted_by_two_methods():
    host, state = Host("xdp"), {1: {0: ProbeState((TIME,), {}, {})}}
    first_reading = ProbeReading({1: {0: {RUNS: 0, RUN_SECONDS: 0}}}, (), state)
    assert host.advance_second({1: (7, 0.1)}, probes=first_reading)[1][RUNS] == 7
    second_reading = ProbeReading({1: {0: {RUNS: 10, RUN_SECONDS: 0.1}}}, {1}, state)
    assert host.advance_second({1: (11, 0.2)}, probes=second_reading)[1][RUNS] == 10
    assert host.get_status(1).sources.runs is Method.PROBE


@pytest.mark.parametrize("cpu_share", [1, 0.5, 0.1])
def test_high_rate_runs_are_estimated_from_samples_at_any_cpu_share(cpu_share):
    host, run_seconds = Host("xdp", "xdp", callers={2: [1]}), 250e-9
    runs_per_window = int(0.01 / (run_seconds + RUN_COST))
    for window in range(20):
        # The program runs either for a whole window or not at all.
        counted = {1: (runs_per_window, runs_per_window * run_seconds)} if window % 3 == 0 else {}
        deltas = host.advance_second(counted, {1: cpu_share / 4, 2: cpu_share * 3 / 4}, 0.01)
        assert deltas[1][RUNS] == pytest.approx(cpu_share / run_seconds)


@pytest.mark.parametrize(
    ("program_type", "run_ns", "sampled", "reason"),
    [("xdp", 3, {1: 0.1}, "below_resolution"), ("tracing", 250, {}, "not_sampled")],
)
def test_runs_that_cannot_be_estimated_are_absent_with_a_reason(
    program_type, run_ns, sampled, reason
):
    host = Host(program_type)
    deltas = host.advance_second({1: (30_000, 30_000 * run_ns / 1e9)}, sampled, coverage=0.01)
    assert RUNS not in deltas[1]
    assert (host.get_status(1).runs_absent, host.get_status(1).sources.runs) == (reason, None)
    assert host.advance_second({1: (5, 0.0)})[1][RUNS] == 5
    assert host.get_status(1).runs_absent == ""


@pytest.mark.parametrize("run_ns", [3, 250])
def test_a_high_rate_tracing_program_reports_its_samples_and_sampled_time(run_ns):
    deltas = Host("tracing").advance_second(
        {1: (30_000, 30_000 * run_ns / 1e9)}, {1: 0.7}, coverage=0.01
    )
    assert (deltas[1][SAMPLES], get_cpu_seconds(deltas)) == (1, {1: pytest.approx(0.7)})


def test_windows_are_scaled_up_when_the_timing_overhead_is_negligible():
    deltas = Host("tracing").advance_second({1: (90_000, 0.009)}, coverage=0.5)
    assert (deltas[1][RUNS], get_cpu_seconds(deltas)) == (180_000, {1: 0.018})
