"""Arithmetic and layouts of `stat`, with values that emulated counters cannot produce."""

import json
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.cli.stat.layout import CsvLayout, ElapsedTimes, JsonLayout, TextLayout
from bpfstat.cli.stat.report import Period, Reporter
from bpfstat.config.events import parse_events
from bpfstat.model.counters import (
    CPU_SECONDS,
    RUNS,
    TIME,
    TIMED_BY_KERNEL,
    CounterKey,
    CounterKind,
    Method,
)
from bpfstat.model.counts import Scope, compute_standard_error, select_summands
from bpfstat.model.derived import derive_metrics
from bpfstat.model.interval import get_increase
from bpfstat.model.program import Program
from bpfstat.model.reasons import Reason
from bpfstat.model.snapshot import Estimate, Identity, ProgramStatus, Row, Sources
from bpfstat.render.program_notes import describe_gaps
from tests.support.counts import make_counters
from tests.support.stat import invoke_cli

ELAPSED = ElapsedTimes([1.0])


def make_status(program_id=1, name="lb", **fields):
    return ProgramStatus(
        Program(program_id, name, "xdp"), Sources(Method.PROBE, None), True, **fields
    )


def build_lines(events, *programs, statuses=None, **options):
    reporter = Reporter([event for (event,) in parse_events([events])], **options)
    period = Period(dict(enumerate(programs, 1)), 1.0)
    return list(
        reporter.build_lines([period], statuses or {i: make_status(i) for i in period.counters}, {})
    )


def test_text_has_ratios_the_multiplexed_share_and_costs_per_run():
    counters = make_counters(
        1000, 2e6, 0.5, cycles=6e6, instructions=9e6, stalled_cycles_frontend=3e6
    )
    lines = build_lines("task-clock,cycles,idle-cycles-frontend,instructions,runs", counters)
    text = list(TextLayout("lb").format_totals(lines, ELAPSED))[1:-1]
    assert [" ".join(row.split()) for row in text] == [
        "2.00 msec task-clock # 0.002 CPUs utilized",
        "6000000 cycles # 3.000 GHz (50.00%)",
        "3000000 idle-cycles-frontend # 50.00% frontend cycles idle (50.00%)",
        "9000000 instructions # 1.50 insn per cycle (50.00%)",
        "# 0.33 stalled cycles per insn",
        "1000 runs # 2000.00 ns per run",
        "# 6000.00 cycles per run",
        "# 3000.00 idle-cycles-frontend per run",
        "# 9000.00 instructions per run",
    ]
    assert len({row.index("#") for row in text}) == 1


def test_no_scale_reports_unscaled_values():
    counters = make_counters(1000, 2e6, 0.25, branches=8000, branch_misses=400)
    lines = build_lines("branches,branch-misses", counters, scale=False)
    assert list(CsvLayout(",").format_totals(lines, ELAPSED)) == [
        "2000,,branches,500000,25.00,,",
        "100,,branch-misses,500000,25.00,5.00,of all branches",
    ]


def test_an_event_that_was_never_scheduled_for_one_program_has_no_sum():
    never_scheduled = make_counters(10, 100) | {CounterKey(CounterKind.EVENT_RUNS, "cycles"): 0}
    lines = build_lines("cycles,runs", make_counters(10, 100, cycles=5), never_scheduled)
    assert [line.value for line in lines] == ["<not counted>", 20]


def test_a_cost_within_the_error_is_below_resolution_and_yields_no_ratio():
    statuses = {1: make_status(subtracted={TIME: Estimate(30, 2)})}
    lines = build_lines(
        "cpu-clock,cycles,runs", make_counters(100, 150, cycles=900), statuses=statuses
    )
    clock, cycles, runs, _ = list(TextLayout("lb").format_totals(lines, ELAPSED))[1:-1]
    assert "below resolution" in clock and "below resolution" in runs
    assert "#" not in cycles


def build_repeated_lines(events, periods, statuses, **options):
    reporter = Reporter([event for (event,) in parse_events([events])], **options)
    return list(reporter.build_lines([Period(counters, 1.0) for counters in periods], statuses, {}))


def build_json_objects(lines):
    return [json.loads(row) for row in JsonLayout().format_totals(lines, ELAPSED)]


def test_a_caller_and_its_sampled_callee_are_marked_in_every_layout():
    caller = make_status(1, owner="lb.service")
    statuses = {
        1: caller._replace(program=caller.program._replace(program_arrays=(9,))),
        2: make_status(2, "callee")._replace(sources=Sources(None, Method.SAMPLE)),
    }
    counters = make_counters(1000, 8e8), {CPU_SECONDS: 0.6}
    lines = build_lines("task-clock", *counters, statuses=statuses, per_program=True)
    assert [" ".join(row.split()) for row in TextLayout("").format_totals(lines, ELAPSED)][
        1:-1
    ] == [
        "lb-1 800.00 msec task-clock # 0.800 CPUs utilized (with tail calls)",
        "callee-2 600.00 msec task-clock # 0.600 CPUs utilized (sampled self time) (0.00%)",
    ]
    assert list(CsvLayout(",").format_totals(lines, ELAPSED)) == [
        "1,lb,800.00,msec,task-clock,800000000,100.00,0.800,CPUs utilized (with tail calls)",
        "2,callee,600.00,msec,task-clock,0,0.00,0.600,CPUs utilized (sampled self time)",
    ]
    keys = "prog-type", "prog-owner", "includes", "sampled", "pcnt-running", "per-run"
    assert [tuple(map(entry.get, keys)) for entry in build_json_objects(lines)] == [
        ("xdp", "lb.service", "tail calls", None, 100, 8e5),
        ("xdp", "", None, True, 0, None),
    ]


def test_a_sum_with_a_sampled_part_is_marked_and_has_no_cost_per_run():
    statuses = {1: make_status(1), 2: make_status(2)._replace(sources=Sources(None, Method.SAMPLE))}
    (line,) = build_lines(
        "task-clock", make_counters(1000, 3e8), {CPU_SECONDS: 0.1}, statuses=statuses
    )
    assert (line.value, line.counted.share) == pytest.approx((400, 0.75))
    assert (line.derived[0].unit, line.cost) == ("CPUs utilized (partly sampled)", None)


def test_events_are_scaled_to_the_runs_from_before_the_probe():
    late_counters = make_counters(250, 5e5, cycles=1e6) | {RUNS: 1000}
    assert list(
        CsvLayout(",").format_totals(build_lines("task-clock,cycles,runs", late_counters), ELAPSED)
    ) == [
        "2.00,msec,task-clock,500000,25.00,0.002,CPUs utilized",
        "4000000,,cycles,500000,25.00,2.000,GHz",
        "1000,,runs,2000000,100.00,2000.00,ns per run",
    ]
    assert build_lines("cycles", late_counters, scale=False)[0].value == 1e6


def test_run_statistics_supply_the_time_from_before_the_probe():
    late_counters = make_counters(250, 2e6, cycles=1e6)
    late_counters |= {
        RUNS: 1000,
        CounterKey(CounterKind.EVENT_RUNS, TIME): 1000,
        TIMED_BY_KERNEL: 750,
    }
    lines = build_json_objects(build_lines("task-clock,cycles", late_counters, per_program=True))
    assert [(e["per-run"], e["runs"], e["pcnt-running"]) for e in lines] == [
        (2000, 1000, 100),
        (4000, 1000, 25),
    ]


def test_an_event_of_one_core_type_is_not_scaled_to_the_other():
    ((cycles,),) = parse_events(["cycles"])
    cycles = cycles._replace(encodings=(cycles.encodings[0]._replace(cpus=frozenset({0})),))
    period = Period({1: make_counters(250, 5e5, cycles=1e6) | {RUNS: 1000}}, 1.0)
    assert next(Reporter([cycles]).build_lines([period], {1: make_status()}, {})).value == 1e6


def test_an_unloaded_program_keeps_its_row_and_an_unmeasured_one_is_not_zero():
    unloaded = {
        i: make_status(i, loaded=False)._replace(sources=Sources(None, None)) for i in (1, 2)
    }
    lines = build_lines("runs", make_counters(7, 700), {}, statuses=unloaded, per_program=True)
    assert [line.value for line in lines] == [7, "<not counted>"]


def test_a_program_may_appear_in_a_later_repetition():
    periods = [{1: make_counters(10, 100)}, {1: make_counters(10, 100), 2: make_counters(6, 60)}]
    assert (
        build_repeated_lines("runs", periods, {1: make_status(1), 2: make_status(2)})[0].value == 13
    )
    assert list(TextLayout("lb").format_interval([], 1.0)) == []


def test_a_program_reloaded_in_each_repetition_has_one_row_and_a_standard_error():
    periods = [{1: make_counters(100, 9000)}, {1: {}, 2: make_counters(300, 33000)}]
    statuses = {1: make_status(1, loaded=False, owner="test"), 2: make_status(2, loaded=False)}
    (line,) = build_json_objects(
        build_repeated_lines("task-clock", periods, statuses, per_program=True)
    )
    keys = "prog-owner", "runs", "per-run", "per-run-stderr"
    assert [line[key] for key in keys] == ["test", 200, 105, 10]
    statuses[2] = make_status(2, owner="another")
    assert len(build_repeated_lines("runs", periods, statuses, per_program=True)) == 2


@pytest.mark.parametrize("reason", ["below_resolution", "not_sampled"])
def test_absent_runs_are_not_counted_and_a_note_names_the_program(reason):
    absent = make_status(runs_absent=reason)._replace(sources=Sources(Method.KERNEL, Method.SAMPLE))
    row = Row(Identity(1, "lb", "xdp"), (absent,), make_counters(0, 0) | {CPU_SECONDS: 0.5})
    lines = build_lines("runs,task-clock", get_increase(None, row, 1, 0), statuses={1: absent})
    assert [line.value for line in lines] == ["<not counted>", 500]
    note = describe_gaps([absent])
    assert note.startswith("no count of runs for lb (id 1): ") and "too often" in note


def test_a_filter_has_separate_counters():
    counters = make_counters(10, 100) | make_counters(3, 30, filter_name="web")
    assert build_lines("runs", counters, scopes=[Scope(filter="web")])[0].value == 3


def test_the_header_repeats_every_26_intervals():
    layout, lines = TextLayout("lb"), build_lines("runs", make_counters(1, 1))
    header_indexes = [
        index for index in range(60) if "".join(layout.format_interval(lines, index))[0] == "#"
    ]
    assert header_indexes == [0, 26, 52]


@given(st.text())
def test_any_name_is_formatted_as_one_printable_line(name):
    lines = build_lines(
        "runs", make_counters(1, 1), statuses={1: make_status(name=name)}, per_program=True
    )
    (row,) = JsonLayout().format_totals(lines, ELAPSED)
    assert json.loads(row)["prog-name"] == name
    for layout in (CsvLayout(","), TextLayout("lb"), JsonLayout()):
        assert all(row.isprintable() for row in layout.format_interval(lines, 1.0))


@pytest.mark.parametrize(
    ("selected", "expected"),
    [((1, 2, 3), [1]), ((2, 3), [2, 3]), ((1, 3), [1, 3]), ((1, 4), []), ((1, 4, 5), [1, 5])],
)
def test_a_sum_counts_no_callee_twice(selected, expected):
    callers = {2: {1}, 3: {2}, 4: {1, 5}}

    def make_callee_status(program_id):
        reason = Reason.TAIL_CALLED if program_id in callers else None
        return make_status(
            program_id, unprobed=reason, callers=frozenset(callers.get(program_id, ()))
        )

    assert (
        select_summands(
            {program_id: make_callee_status(program_id) for program_id in selected}, has_run=bool
        )
        == expected
    )


@given(st.lists(st.floats(0, 1e12), min_size=2, max_size=20))
def test_the_standard_error_is_that_of_the_mean(values):
    expected = statistics.stdev(values) / len(values) ** 0.5
    assert compute_standard_error(values) == pytest.approx(expected, abs=1e-3)


@given(st.integers(0, 10**12), st.integers(1, 10**12))
def test_a_rate_with_an_si_prefix_keeps_its_value(amount, ns):
    ((value, unit, _),) = derive_metrics("page-faults", amount, {TIME: ns})
    factor = {"/": 1, "K": 1e3, "M": 1e6, "G": 1e9}[unit[0]]
    assert value * factor == pytest.approx(amount / ns * 1e9)
    assert value <= 1000 or unit == "G/sec"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "with -b"),
        ("-b 1 -x, -j", "drop one"),
        ("-b 1 -x ''", "needs a separator"),
        ("-b 1 -o ''", "needs a file name"),
        ("-b 1 -e cycles:u", "cycles:u"),
        ("-b 1 -C 3-1", "not a CPU list"),
        ("-b 1 -C 0-99999999999", "not a CPU list"),
        ("-b 1 -C 9999", "not online"),
        ("-b 1 --control fifo:{directory}/missing", "mkfifo"),
        ("-b 1 --control fifo:{directory}", "not a FIFO"),
    ],
)
def test_invalid_flags_are_rejected_with_the_reason(flags, message, capfd, tmp_path):
    outcome = invoke_cli(capfd, f"stat {flags.format(directory=tmp_path)}")
    assert outcome.status and message in outcome.notes[0]


@pytest.mark.parametrize("flags", ["--log-fd 9999", "--control fd:9999", "--control pipe:a"])
def test_file_descriptors_and_control_channels_are_validated_during_parsing(flags, capfd):
    with pytest.raises(SystemExit, match="2"):
        invoke_cli(capfd, f"stat -b 1 {flags}")
    assert f"argument {flags.split()[0]}" in capfd.readouterr().err
