"""Rates and output of `top`, computed from snapshots."""

import json
import math
import os
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfstat.cli.top import feed
from bpfstat.cli.top.columns import Glyphs, draw_sparkline, truncate_text
from bpfstat.cli.top.report import Frame, format_json, format_text
from bpfstat.cli.top.screen import Screen
from bpfstat.cli.top.view import View
from bpfstat.errors import UserError
from bpfstat.model.costs import Costs, Part
from bpfstat.model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    RUNS,
    SAMPLES,
    TIME,
    CounterKey,
    CounterKind,
    Method,
)
from bpfstat.model.display_value import format_compact
from bpfstat.model.program import Program
from bpfstat.model.rates import Rates, sum_cpu_percent
from bpfstat.model.reasons import Reason
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Snapshot, Sources
from bpfstat.pipeline.select_sources.rows import find_estimates
from bpfstat.render.tables import format_table, get_text_width


def make_row(counters, name="lb", program_id=1, unresolved=False, cpu=Method.KERNEL, **status):
    member = ProgramStatus(Program(program_id, name, "xdp"), Sources(Method.KERNEL, cpu), **status)
    return Row(
        Identity(program_id, name, "xdp"),
        (member,),
        counters,
        unresolved,
        estimated=find_estimates([member]),
    )


def make_frame(*row_lists, times=range(99), **fields):
    """Each of `row_lists` is one snapshot's rows; `times` defaults to 1 s intervals."""
    rates = Rates()
    for taken_at, rows in zip(times, row_lists, strict=False):
        snapshot = Snapshot(taken_at, tuple(rows), **fields)
        costs, _ = rates.update(snapshot)
    return Frame("host", 0, snapshot, costs)


def compute_rates(*totals, times=range(99), **fields):
    return make_frame(*([make_row(counters, **fields)] for counters in totals), times=times).costs[
        0
    ]


def make_run_counters(runs, ns=100):
    seconds = runs * ns / 1e9
    return {
        RUNS: runs,
        CounterKey(CounterKind.EVENT_RUNS, TIME): runs,
        RUN_SECONDS: seconds,
        CPU_SECONDS: seconds,
    }


def format_rates(rates):
    return [
        str(value)
        for value in (rates.cpu_percent, rates.runs_per_second, rates.ns_per_run, rates.ipc)
    ]


def make_event_counters(event, count, runs):
    return {
        CounterKey(CounterKind.EVENTS, event): count,
        CounterKey(CounterKind.EVENT_RUNS, event): runs,
    }


def make_sample_counters(samples):
    return {
        SAMPLES: samples,
        CPU_SECONDS: samples / 1000,
        CounterKey(CounterKind.SELF_EVENTS, "cycles"): samples * 4,
        CounterKey(CounterKind.SELF_EVENTS, "instructions"): samples * 2,
    }


def test_rates_cover_the_last_refresh_interval():
    assert format_rates(
        compute_rates(make_run_counters(0), make_run_counters(5), make_run_counters(200_005))
    ) == ["2.00", "200k", "100", "-"]


def test_unmeasured_values_are_absent_and_idle_values_are_zero():
    assert format_rates(compute_rates({}, {})) == ["-"] * 4
    assert format_rates(compute_rates(make_run_counters(9))) == ["-"] * 4
    assert format_rates(compute_rates({}, make_run_counters(9)))[1:] == ["-"] * 3
    assert format_rates(compute_rates(make_run_counters(9), make_run_counters(9))) == [
        "0",
        "0",
        "-",
        "-",
    ]


def test_a_cost_below_resolution_is_not_zero():
    row_lists = ([make_row(make_run_counters(runs, ns=0), unresolved=True)] for runs in (0, 50))
    unresolved = make_frame(*row_lists)
    assert format_rates(unresolved.costs[0]) == ["<res", "50.0", "<res", "-"]
    (program,) = json.loads(format_json(unresolved, View()))["programs"]
    assert program["ns_per_run"] is None
    assert program["below_resolution"] == ["cpu_percent", "ns_per_run"]


def test_runs_from_windows_are_averaged_and_marked():
    bursts = (
        make_run_counters(0),
        make_run_counters(0),
        make_run_counters(0),
        make_run_counters(4e6),
        make_run_counters(4e6),
        make_run_counters(4e6),
    )
    assert format_rates(compute_rates(*bursts, coverage={"runs": 0.1, "time": 0.1})) == [
        "~10.0",
        "~1.00M",
        "~100",
        "-",
    ]


def test_a_subsampling_probe_still_counts_runs_exactly():
    assert format_rates(
        compute_rates(
            make_run_counters(0), make_run_counters(50), coverage={"runs": 1, "time": 0.5}
        )
    )[1:3] == ["50.0", "~100"]


def test_ipc_comes_from_a_probe_with_each_event_divided_by_its_own_runs():
    events = make_event_counters("cycles", 20_000, 100) | make_event_counters(
        "instructions", 20_000, 50
    )
    probed = compute_rates(
        make_run_counters(0),
        make_run_counters(100) | make_sample_counters(500) | events,
        coverage={"instructions": 0.5},
    )
    assert {event: str(value) for event, value in probed.per_run.items()} == {
        "cycles": "200",
        "instructions": "~400",
    }
    assert str(probed.ipc) == "~2.00"


@pytest.mark.parametrize(("samples", "ipc"), [(100, "~0.50"), (99, "-")])
def test_ipc_from_samples_needs_100_samples(samples, ipc):
    assert (
        str(compute_rates({}, make_sample_counters(50), make_sample_counters(samples)).ipc) == ipc
    )


def test_sparse_samples_are_averaged_but_a_past_burst_is_discarded():
    def format_cpu_percent(*samples):
        return format_rates(compute_rates(*map(make_sample_counters, samples), cpu=Method.SAMPLE))[
            0
        ]

    assert [
        format_cpu_percent(0, 2, 2, 4, 4),
        format_cpu_percent(0, 900, 1800),
        format_cpu_percent(0, 900, 900),
    ] == ["~0.10", "~90.0", "~0"]
    assert format_rates(compute_rates({}, make_sample_counters(5), cpu=Method.SAMPLE))[0] == "~0.50"


def test_a_restarted_daemon_gives_no_negative_rate():
    assert (
        format_rates(
            compute_rates(make_run_counters(1000), make_run_counters(2000), make_run_counters(5))
        )
        == ["-"] * 4
    )
    assert (
        format_rates(
            compute_rates(make_run_counters(2000), make_run_counters(5), make_run_counters(15))
        )[1]
        == "10.0"
    )
    assert (
        format_rates(compute_rates(make_run_counters(5), make_run_counters(15), times=(900, 3)))
        == ["-"] * 4
    )


def test_rates_use_the_snapshot_timestamps():
    assert format_rates(
        compute_rates(make_run_counters(0), make_run_counters(1e6), times=(7000, 7004))
    )[:2] == ["2.50", "250k"]


def test_time_per_run_is_divided_by_the_runs_that_were_timed():
    assert format_rates(compute_rates(make_run_counters(0), make_run_counters(50) | {RUNS: 200}))[
        1:3
    ] == ["200", "100"]


def test_windows_without_a_run_give_no_zero():
    assert (
        format_rates(
            compute_rates(
                make_run_counters(9), make_run_counters(9), coverage={"runs": 0.1, "time": 0.1}
            )
        )
        == ["-"] * 4
    )


@pytest.mark.parametrize("total", [math.nan, math.inf])
def test_non_finite_totals_give_no_rate(total):
    assert format_rates(compute_rates(make_run_counters(0), make_run_counters(total))) == ["-"] * 4


@pytest.mark.parametrize(
    ("reason", "message"), [("below_resolution", "too short"), ("not_sampled", "cannot see it")]
)
def test_absent_runs_are_not_zero_and_have_a_note(reason, message):
    absent = make_frame(
        [make_row(make_run_counters(9))], [make_row(make_run_counters(9), runs_absent=reason)]
    )
    assert format_rates(absent.costs[0]) == ["-"] * 4
    note = format_text(absent, View()).splitlines()[-1]
    assert note.startswith("! no runs or time per run for lb (id 1): ") and message in note
    assert json.loads(format_json(absent, View()))["programs"][0]["runs_absent"] == [reason]


def test_an_interval_with_absent_runs_is_excluded_from_the_average():
    row_lists = (
        [make_row(make_run_counters(0))],
        *[[make_row(make_run_counters(0), runs_absent="not_sampled")]] * 5,
    )
    resumed = ([make_row(make_run_counters(runs), coverage={"runs": 0.1})] for runs in (0, 800))
    assert format_rates(make_frame(*row_lists, *resumed).costs[0])[1] == "~800"


def test_a_total_that_reappears_causes_no_spike():
    row_lists = (
        [make_row(make_run_counters(1e6))],
        [make_row({}, cpu=None)],
        [make_row(make_run_counters(1e6 + 5))],
    )
    assert format_rates(make_frame(*row_lists).costs[0]) == ["-"] * 4


def test_a_short_lived_program_is_shown_once():
    unloaded_rows = [make_row(make_run_counters(5000), loaded=False, attached_to="xdp:eth0")]
    frame = make_frame([], unloaded_rows)
    assert format_rates(frame.costs[0]) == ["0.05", "5.00k", "100", "-"]
    assert "(unloaded)" in format_text(frame, View()) and "programs: 0" in format_text(
        frame, View()
    )
    assert json.loads(format_json(frame, View()))["programs"][0]["loaded"] is False
    assert len(make_frame([], [make_row({}, loaded=False)]).costs) == 1
    assert len(make_frame([make_row(make_run_counters(1))], unloaded_rows).costs) == 1
    assert (
        make_frame([], unloaded_rows, unloaded_rows).costs == make_frame(unloaded_rows).costs == []
    )


def test_a_new_row_of_a_known_program_has_no_rate_yet():
    merged = make_row(make_run_counters(5))._replace(identity=Identity(None, "lb", "xdp"))
    assert (
        format_rates(make_frame([make_row(make_run_counters(900))], [merged]).costs[0]) == ["-"] * 4
    )


@settings(derandomize=True, deadline=None)
@given(st.floats(0.005, 9e14))
def test_a_compact_value_is_short_and_accurate(value):
    text = format_compact(value)
    number = text.rstrip("kMGT")
    scale = 1000 ** " kMGT".index(text[len(number) :] or " ")
    assert len(text) <= 5
    assert float(number) * scale == pytest.approx(value, rel=0.0051, abs=0.0051)


def test_the_sparkline_is_scaled_to_its_visible_values():
    assert draw_sparkline([99, 1, None, 0, 4, 8], 5, Glyphs().bars) == "▁  ▃▆"


def make_three_program_frame(owner="cilium", **fields):
    def make_rows(second):
        return [
            make_row(
                make_run_counters(1000 * second, ns=900),
                "slow",
                1,
                owner=owner,
                attached_to="tc:eth0:ingress",
            ),
            make_row(make_run_counters(90_000 * second), "frequent", 2),
            make_row({}, "callee", 3, unprobed=Reason.TAIL_CALLED),
        ]

    return make_frame(make_rows(0), make_rows(1), **fields)


def render_after_keys(keys, size=(80, 24), **fields):
    screen = Screen(View(), make_three_program_frame(**fields), Glyphs())
    for key in keys:
        screen.build_lines(*size)
        screen.handle_key(key)
    return ["".join(text for text, _ in line).rstrip() for line in screen.build_lines(*size)]


@pytest.mark.parametrize(
    ("keys", "names"),
    [
        ("", "frequent slow callee"),
        ("n", "slow frequent callee"),
        ("c", "slow frequent callee"),
        ("<", "callee frequent slow"),
        ("/ETH0 cil", "slow"),
        ("/slq\x7f\nn", "slow"),
        ("/slow\n\x1b", "frequent slow callee"),
    ],
)
def test_keys_sort_and_search_and_unmeasured_programs_are_last(keys, names):
    assert [line.split()[1] for line in render_after_keys(keys)[3:6] if line] == names.split()


def test_scrolling_reaches_the_last_program_and_its_reason():
    assert "callee" in render_after_keys(["KEY_END"], size=(80, 5))[3]
    assert "No probe on callee (id 3): it is only reached by tail calls" in " ".join(
        render_after_keys(["KEY_END"])
    )
    assert "! no probe on callee (id 3): " in format_text(make_three_program_frame(), View())


KEYS = st.sampled_from([*"<>/?cnoq\n\x1b漢", "KEY_DOWN", "KEY_NPAGE", "KEY_HOME", "KEY_END"])


@settings(derandomize=True, deadline=None)
@given(st.lists(KEYS, max_size=6), st.integers(1, 200), st.integers(1, 30), st.text(max_size=99))
def test_any_screen_fits_the_terminal_and_is_printable(keys, width, height, owner):
    lines = render_after_keys(keys, (width, height), owner=owner)
    assert len(lines) <= height
    assert all(line.isprintable() for line in lines)
    assert width < 10 or all(get_text_width(line) <= width for line in lines)


def test_80_columns_drop_the_empty_column_and_keep_the_end_of_a_path():
    lines = render_after_keys("", owner=f"pin:/sys/fs/bpf/{'x' * 200}/from_netdev")
    assert " ".join(lines[2].split()) == "ID NAME CPU% RUNS/S NS/RUN HISTORY OWNER ATTACHED"
    assert lines[4].split()[-2].startswith("…x") and "x/from_netdev tc:eth0" in lines[4]
    assert "IPC" in render_after_keys("i")[2]


@pytest.mark.parametrize(
    ("reason", "sysctl"), [("throttled", "max_sample_rate"), ("shallow_stacks", "max_stack")]
)
def test_an_unavailable_sampler_names_its_sysctl(reason, sysctl):
    unavailable = {Method.PROBE: Reason.KERNEL_REFUSES, Method.SAMPLE: reason}
    lines = render_after_keys("", unavailable=unavailable)
    assert len(lines) == 24 and lines[-1].startswith("q quit")
    for text in (
        " ".join(lines),
        format_text(make_three_program_frame(unavailable=unavailable), View()),
    ):
        assert f"kernel.perf_event_{sysctl} is too low" in text


def test_a_search_finds_callees_and_merged_programs_by_device():
    callee = make_row({}, "callee", 1, attached_to="tail_call:entry,xdp:eth0")
    copies = [make_row({}, "copy", n, attached_to=f"xdp:eth{n - 2}").members[0] for n in (2, 3)]
    merged = Row(Identity(None, "copy", "xdp"), tuple(copies), {})
    matches = View(search="eth0").sort_programs(
        make_frame([callee, merged, make_row({}, "other", 4)]).costs
    )
    assert [rates.row.identity.name for rates in matches] == ["callee", "copy"]


def test_wide_and_combining_characters_are_aligned():
    assert [get_text_width(text) for text in ("abc", "漢字", "e\u0301", "▆…")] == [3, 4, 1, 2]
    assert [truncate_text("漢字漢字", 6, Glyphs(), end) for end in (False, True)] == [
        "漢字… ",
        "…漢字 ",
    ]
    assert format_table(["A", "B"], [["漢字", "x"]]) == "A     B\n漢字  x"


class ScriptedSource(feed.SnapshotSource):
    """Each step is an exception to raise or a snapshot timestamp. The last step repeats."""

    name = "host"

    def __init__(self, *steps):
        self.steps, self.wait_count = list(steps), 0

    def read(self):
        step = self.steps.pop(0) if self.steps[1:] else self.steps[0]
        if isinstance(step, Exception):
            raise step
        return Snapshot(step, (make_row(make_run_counters(step * 10)),))

    def wait(self, *_):
        self.wait_count += 1
        raise InterruptedError


@pytest.fixture
def iter_frames():
    signals = os.eventfd(0)
    yield lambda source: feed.Feed(source, 0.01).iter_frames(signals)
    os.close(signals)


@pytest.mark.parametrize("first_coverage", [1.0, 0.1])
def test_a_high_rate_total_matches_its_owner_and_discards_the_first_interval(first_coverage):
    def make_snapshot(second, seconds):
        coverage = {"runs": 0.1 if second else first_coverage}
        high_rate_row = make_row(make_run_counters(seconds * 1e7), owner="agent", coverage=coverage)
        return Snapshot(
            second, (high_rate_row,), costs=Costs(owners={("agent", Part.PROGRAMS): seconds})
        )

    source = feed.SnapshotSource()
    snapshots = (make_snapshot(*point) for point in enumerate([0, 0.3, 0.88, 1.76, 2.04]))
    source.name, source.read = "host", lambda: next(snapshots)
    frame_feed = feed.Feed(source, 1.0)
    for expected in (30, 58, 73, 58):
        assert frame_feed.refresh()
        [owner] = frame_feed.frame.totals.owners
        total = sum_cpu_percent(frame_feed.frame.costs, frame_feed.frame.totals)
        assert [total.value, owner.cpu_percent.value] == pytest.approx([expected] * 2)


def test_source_errors_are_retried_without_a_busy_loop(iter_frames, capsys):
    source = ScriptedSource(1, OSError(24, "Too many open files"), UserError("gone"), 1, 5)
    assert format_rates(next(iter_frames(source)).costs[0])[1] == "10.0"
    assert capsys.readouterr().err == "bpfstat: retrying: [Errno 24] Too many open files\n"
    assert source.wait_count == 4


@pytest.mark.parametrize(("step", "message"), [(UserError("gone"), "gone"), (1, "not collected")])
def test_a_persistent_error_or_stall_ends_piped_output(step, message, iter_frames, monkeypatch):
    monkeypatch.setattr(feed, "_STALLED_SECONDS", 0.05)
    monkeypatch.setattr(feed, "_RETRY_SECONDS", 0.1)
    started_at = time.monotonic()
    with pytest.raises(UserError, match=message):
        next(iter_frames(ScriptedSource(1, step)))
    assert time.monotonic() - started_at > 0.1
