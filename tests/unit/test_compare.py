"""`bpfstat compare` on the JSON output of `stat`."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.cli.compare import command
from bpfstat.cli.compare.changes import Change, SavedCost
from bpfstat.cli.compare.saved import read_result
from bpfstat.cli.stat.layout import ElapsedTimes, JsonLayout
from bpfstat.cli.stat.report import Period, Reporter
from bpfstat.config.events import parse_events
from bpfstat.errors import UserError
from bpfstat.model.counters import CPU_SECONDS, TIME, Method
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Estimate, ProgramStatus, Sources
from tests.harness import CHECKOUT
from tests.support.counts import make_counters
from tests.support.daemon import run_bpfstat
from tests.support.stat import invoke_cli


def format_result(
    name,
    *costs,
    runs=1000,
    event="task-clock",
    error=0.0,
    timestamp=None,
    raw=False,
    id=None,
    **options,
):
    """Return the `stat -j` output for a program. `costs` has one cost per run per repetition."""
    id = id or sum(name.encode())
    program = Program(id, name, options.get("type", "xdp"))
    sources = Sources(None if options.get("sampled") else Method.PROBE, Method.SAMPLE)
    overhead = {TIME: Estimate(30, error)}
    status = ProgramStatus(program, sources, owner=options.get("owner", ""), subtracted=overhead)
    periods = []
    for cost in costs:
        total, measured = cost * runs, options.get("measured", 1)
        counters = make_counters(runs, total, measured, instructions=total, page_faults=0)
        counters = {} if options.get("sampled") else counters
        periods.append(Period({id: counters | {CPU_SECONDS: total / 1e9}}, 1.0))
    reporter = Reporter([e for (e,) in parse_events([event])], per_program=not options.get("sum"))
    lines = list(reporter.build_lines(periods, {id: status}, {}))
    layout = JsonLayout(len(costs) > 1, raw)
    rows = (
        layout.format_interval(lines, timestamp)
        if timestamp
        else layout.format_totals(lines, ElapsedTimes([1] * len(costs)))
    )
    return "".join(f"{row}\n" for row in rows)


@pytest.fixture
def compare(capfd, tmp_path):
    def compare(old, new, flags=""):
        for name, content in ("old", old), ("new", new):
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return invoke_cli(capfd, f"compare {tmp_path}/old {tmp_path}/new {flags}")

    return compare


def parse_rows(outcome):
    return [" ".join(line.split()) for line in outcome.out.splitlines()[1:]]


def test_programs_are_matched_by_name_and_compared_per_run(compare):
    old = format_result("lb", 100) + format_result("gone", 5)
    new = format_result("fresh", 9) + format_result("lb", 110, runs=7, event="cpu-clock")
    outcome = compare(old, new)
    assert outcome.status == 0
    assert parse_rows(outcome) == [
        "fresh time (ns) - 9.00 - missing in OLD",
        "gone time (ns) 5.00 - - missing in NEW",
        "lb time (ns) 100.00 110.00 +10.0% only 7 measured runs in NEW",
    ]


def test_raw_and_net_values_are_not_compared(compare):
    assert compare(format_result("lb", 1, raw=True), format_result("lb", 1, raw=True)).status == 0
    outcome = compare(format_result("lb", 1), format_result("lb", 1, raw=True))
    assert (outcome.status, outcome.out) == (2, "")
    assert "--raw" in outcome.err


FW = format_result("fw", 100)
BOTH_EVENTS = format_result("fw", 100, event="task-clock,instructions")


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        (FW, format_result("fw_v2", 270), "missing in NEW"),
        (FW, format_result("fw", 100, runs=0), "no runs counted in NEW"),
        (format_result("fw", 100, runs=0), FW, "no runs counted in OLD"),
        (
            format_result("fw", 100, runs=0),
            format_result("fw", 100, runs=0),
            "no runs counted in both",
        ),
        (format_result("fw", 100, runs=0), "", "no runs counted in OLD, missing in NEW"),
        (FW, format_result("fw", 100, sampled=True), "only sampled in NEW"),
        (
            format_result("fw", 100, sampled=True),
            format_result("fw", 900, sampled=True),
            "only sampled in both",
        ),
        (BOTH_EVENTS, FW, "not counted in NEW"),
        (format_result("fw", 100, event="task-clock,page-faults"), FW, "not counted in NEW"),
        (FW, format_result("fw", 100, runs=99), "only 99 measured runs in NEW"),
        (format_result("fw", 100, runs=99), FW, "only 99 measured runs in OLD"),
        (
            FW,
            format_result("fw", 100, runs=60, event="task-clock,cpu-clock"),
            "only 60 measured runs",
        ),
        (
            BOTH_EVENTS,
            format_result("fw", 100, event="task-clock,instructions", measured=0.05),
            "only 50",
        ),
        (FW, format_result("fw", 0), "counted 0 in NEW"),
        (
            format_result("fw", 500, error=560),
            format_result("fw", 1100, error=560),
            "too small to resolve",
        ),
        (FW + format_result("fw", 100, id=2), FW, "fewer programs in NEW"),
    ],
    ids=lambda value: "" if "{" in value else value,
)
def test_a_cost_that_cannot_be_compared_fails_unless_it_is_allowed(compare, old, new, reason):
    files = format_result("lb", 50) + old, format_result("lb", 50) + new
    outcome = compare(*files, "--fail-above 25% --allow-missing 'lb,f'")
    assert outcome.status == 1
    assert f"FAIL: {reason}" in outcome.out and "cannot compare fw;" in outcome.err
    assert compare(*files, "--fail-above 25% --allow-missing 'other,f?'").status == 0
    assert compare(*files).status == 0


CALLER = format_result("entry", 100, event="task-clock,instructions").replace(
    '"runs" :', '"includes" : "tail calls", "runs" :'
)
CALLEE = format_result("callee", 50, sampled=True)


@pytest.mark.parametrize("flags", ["", "-e instructions"])
@pytest.mark.parametrize(
    "callee",
    [
        CALLEE,
        format_result("callee", 0, sampled=True, event="runs,task-clock"),
        format_result("callee", 50, sampled=True, type="ext"),
    ],
    ids=["sampled", "no sample", "extension"],
)
def test_a_callee_in_both_files_does_not_fail(compare, callee, flags):
    outcome = compare(CALLER + callee, CALLER + callee, f"--fail-above 5% {flags}")
    assert outcome.status == 0
    assert parse_rows(outcome)[0].endswith("included in its caller's row")


def test_a_released_result_with_a_callee_passes_against_itself(compare):
    result = (CHECKOUT / "tests/released/0.1.0/per-program.json").read_text()
    # The cost of demo_checksum is within its calibration error in this file.
    assert compare(result, result, "--fail-above 5% --allow-missing demo_checksum").status == 0


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (CALLEE, ""),
        (format_result("callee", 50), CALLEE),
        [format_result("callee", 50, sampled=True, type="lsm")] * 2,
        [format_result("callee", 50, runs=0, event="runs,task-clock")] * 2,
    ],
    ids=["removed", "one side", "other type", "idle"],
)
def test_a_caller_exempts_no_other_missing_cost(compare, old, new):
    outcome = compare(CALLER + old, CALLER + new, "--fail-above 5%")
    assert outcome.status == 1 and "cannot compare callee;" in outcome.err


def test_a_memory_limit_allows_small_files_and_is_never_a_regression(tmp_path):
    path, limit = tmp_path / "result", ["prlimit", f"--as={200_000 * 1024}"]
    path.write_text(FW)
    assert run_bpfstat("compare", path, path, prefix=limit).returncode == 0
    result = run_bpfstat("compare", path, "/dev/zero", prefix=limit)
    assert result.returncode == 2 and result.stderr.startswith("bpfstat: out of memory;")


@pytest.mark.parametrize("error", [OSError("disk full"), ImportError("mmap"), OverflowError("x")])
def test_no_error_exits_with_the_status_of_a_regression(compare, monkeypatch, error):
    def raise_error(_):
        raise error

    monkeypatch.setattr(command, "format_comparison_table", raise_error)
    outcome = compare(FW, FW)
    assert outcome.status == 2 and str(error) in outcome.err


@pytest.mark.parametrize("limit", ["500ns", "5x", "five", "5%%"])
def test_an_invalid_limit_gets_a_percentage_as_its_example(compare, capfd, limit):
    with pytest.raises(SystemExit, match="2"):
        compare(FW, FW, f"--fail-above {limit}")
    assert f"{limit!r} is not a percentage from 0 to 1000000, such as 5%" in capfd.readouterr().err


def test_a_new_program_or_event_does_not_fail(compare):
    assert compare(FW, BOTH_EVENTS + format_result("new", 9, runs=1), "--fail-above 5").status == 0


def test_every_program_needs_a_selected_event(compare):
    result = BOTH_EVENTS + format_result("no_btf", 100)
    outcome = compare(result, result, "--fail-above 5 -e instructions")
    assert parse_rows(outcome)[1] == "no_btf instructions - - - FAIL: not counted in both"
    assert outcome.status == 1


def test_an_allowed_program_still_fails_when_its_cost_increases(compare):
    assert (
        compare(FW, format_result("fw", 270, runs=9), "--fail-above 5 --allow-missing fw").status
        == 1
    )


def test_the_runs_of_all_repetitions_count(compare):
    assert compare(FW, format_result("fw", 100, 100, runs=50), "--fail-above 5").status == 0


def test_a_sum_is_compared_but_rejects_fail_above(compare):
    files = [format_result("lb", ns, event="runs,task-clock", sum=True) for ns in (100, 150)]
    assert parse_rows(compare(*files)) == ["(sum) time (ns) 100.00 150.00 +50.0%"]
    outcome = compare(*files, "--fail-above 90")
    assert outcome.status == 2 and "--per-program" in outcome.err


@pytest.mark.parametrize(
    ("first", "second", "titles"),
    [
        ({"owner": "a"}, {"owner": "b"}, ["fw (a)", "fw (b)"]),
        ({"owner": ""}, {"owner": "b"}, ["fw", "fw (b)"]),
        ({"type": "lsm"}, {"type": "xdp"}, ["fw (lsm)", "fw (xdp)"]),
    ],
)
def test_programs_with_the_same_name_are_compared_separately(compare, first, second, titles):
    busy = format_result("fw", 100, runs=10**6, id=1, **first)
    old, new = (busy + format_result("fw", ns, id=ns, **second) for ns in (100, 300))
    outcome = compare(old, new, "--fail-above 5")
    assert parse_rows(outcome) == [
        f"{titles[0]} time (ns) 100.00 100.00 +0.0%",
        f"{titles[1]} time (ns) 100.00 300.00 +200.0% FAIL: above 5%",
    ]
    assert outcome.status == 1


def test_indistinguishable_programs_are_marked_as_merged(compare):
    old = format_result("fw", 100, id=1) + format_result("fw", 300, id=2)
    new = format_result("fw", 100, id=3, owner="a") + format_result("fw", 300, id=4, owner="b")
    assert parse_rows(compare(old, new)) == [
        "fw time (ns) 200.00 200.00 +0.0% merges 2 programs; owners: a, b"
    ]


def test_one_owners_program_can_be_allowed_to_be_missing(compare):
    new = format_result("fw", 100, id=1, owner="a")
    old, flags = new + format_result("fw", 100, id=2, owner="b"), "--fail-above 5 --allow-missing"
    assert compare(old, new, f"{flags} owner:a").status == 1
    assert compare(old, new, f"{flags} owner:b").status == 0


@pytest.mark.parametrize(
    ("old", "new", "error", "status"),
    [
        (100, 105, 0, 0),
        (100, 105.1, 0, 1),
        (100, 50, 0, 0),
        (100, 0, 2, 0),
        (0, 50, 2, 1),
        (100, 108, 4, 0),
        (100, 109, 4, 1),
        (100, 180, 45, 1),
    ],
)
def test_the_calibration_error_tolerates_only_a_small_increase(compare, old, new, error, status):
    files = (format_result("lb", cost, error=error) for cost in (old, new))
    assert compare(*files, "--fail-above 5%").status == status


@pytest.mark.parametrize(
    ("new", "suffix"),
    [
        ((104, 110), "+7.0% +-9.0% within noise"),
        ((106, 108), "+7.0% +-3.0% FAIL: above 5%"),
        ((100, 440), "+170.0% +-510.0% FAIL: too noisy for a limit of 5%"),
        ((70, 130), "+0.0% +-90.0% FAIL: too noisy for a limit of 5%"),
        ((40, 60), "-50.0% +-30.0%"),
    ],
)
def test_the_standard_error_of_repetitions_distinguishes_noise_from_change(compare, new, suffix):
    outcome = compare(format_result("lb", 100, 100), format_result("lb", *new), "--fail-above 5%")
    assert parse_rows(outcome)[0].endswith(suffix)
    assert outcome.status == ("FAIL" in suffix)


COSTS = st.builds(SavedCost, *[st.floats(0, 1e4)] * 3, st.just(1000), st.just(1))


@given(COSTS, COSTS, st.floats(0, 100))
def test_no_noise_or_error_lets_more_than_twice_the_limit_pass(old, new, limit):
    change = Change("lb", "", (), TIME, old, new, True)
    if new.per_run > old.per_run * (1 + 2 * limit / 100 + 1e-6):
        assert change.evaluate(limit)[0] or change.gap


def test_events_can_be_selected(compare):
    old, new = (
        format_result("lb", ns) + format_result("lb", 50, event="instructions") for ns in (100, 200)
    )
    assert compare(old, new, "--fail-above 5 -e instructions").status == 0
    assert compare(old, new, "--fail-above 5 -e instructions,task-clock").status == 1
    assert "did you mean 'instructions'" in compare(old, new, "-e instrutions").err


def test_intervals_are_weighted_by_their_runs(compare):
    intervals = format_result("lb", 100, runs=900, timestamp=1) + format_result(
        "lb", 200, runs=100, timestamp=2
    )
    assert parse_rows(compare(intervals, format_result("lb", 110))) == [
        "lb time (ns) 110.00 110.00 +0.0%"
    ]


def test_a_summary_replaces_only_its_own_intervals(compare):
    old = (
        format_result("lb", 100, runs=60, timestamp=1)
        + format_result("lb", 100, runs=60)
        + format_result("fw", 5, timestamp=1)
    )
    assert parse_rows(compare(old, old)) == [
        "fw time (ns) 5.00 5.00 +0.0%",
        "lb time (ns) 100.00 100.00 +0.0% only 60 measured runs in NEW",
    ]


def test_encoding_and_format_variants_are_equivalent(compare):
    canonical = format_result("lb", 100) + format_result("fw", 30)
    with_extra_text = "\ufeff" + f"{canonical}\nbpfstat: a note\nEvents enabled\n".replace(
        "\n", " \r\n"
    )
    records = [json.loads(line) for line in canonical.splitlines()]
    for variant in (
        with_extra_text,
        f"no newline{canonical}",
        json.dumps(records),
        json.dumps(records, indent=2),
    ):
        assert compare(variant, canonical) == compare(canonical, canonical)
    assert compare(canonical.encode("utf-16"), canonical) == compare(canonical, canonical)


def test_an_unbounded_file_is_rejected(capfd):
    assert "larger than 256 MiB" in invoke_cli(capfd, "compare /dev/zero /dev/zero").err


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no JSON lines"),
        ("1.17,msec,cpu-clock,1163607,100.00,,\n", "no JSON lines"),
        ('{"counter-value" : "1.0", "event" : "cycles"}\n', "`pcnt-running`"),
        *[
            (re.sub(f'("{key}" : )[^,}}]+', rf"\g<1>{value}", format_result("lb", 1)), "line 1")
            for key in ("counter-value", "runs", "per-run", "per-run-error", "pcnt-running")
            for value in ("NaN", "Infinity", '"nan"')
        ],
        (format_result("lb", 1) + format_result("fw", 1)[:40], "line 2"),
        (format_result("lb", -1), "line 1"),
        (format_result("lb", 1).replace("0.001000", "n/a"), "`counter-value` is 'n/a'"),
        (format_result("lb", 1).replace("prog-name", "name"), "no `prog-name`"),
        (format_result("lb", 1).encode("utf-16-le"), "UTF-8"),
        ('{"a":' + "[" * 60_000, "line 1"),
        (format_result("other", 1), "in both files"),
        (format_result("lb", 1, runs=0), "in both files"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_or_incomparable_input_exits_with_status_2(compare, content, message):
    outcome = compare(format_result("lb", 1), content, "--fail-above 5%")
    assert (outcome.status, outcome.out) == (2, "")
    assert message in outcome.err


@given(st.data())
def test_a_corrupt_file_is_parsed_or_rejected(tmp_path_factory, data):
    content = format_result("lb", 100).encode()
    start = data.draw(st.integers(0, len(content)))
    path = tmp_path_factory.getbasetemp() / "damaged"
    path.write_bytes(content[:start] + data.draw(st.binary(max_size=4)) + content[start + 2 :])
    try:
        assert len(read_result(str(path))) == 1
    except UserError as error:
        assert error.status == 2
