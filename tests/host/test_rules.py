"""The recording rules and alerts, and the dashboards' arithmetic, as promtool evaluates them."""

import pytest

from tests.monitoring import DEPLOY, panels
from tests.monitoring.promtool import check_rules, load_rules, run_promtool

HOST_LABELS = 'job="j",instance="h"'
PROGRAM_LABELS = f'{HOST_LABELS},prog_name="lb",prog_type="xdp"'


def make_host_series(metric, values, labels=""):
    return {f"bpfstat_{metric}{{{HOST_LABELS},{labels}}}": values}


def make_program_series(metric, values, labels="", prog_id=7):
    return {f'bpfstat_program_{metric}{{{PROGRAM_LABELS},prog_id="{prog_id}",{labels}}}': values}


def make_counter(per_minute, minutes=40):
    return f"0+{per_minute:.12f}x{minutes}"


def make_run_series(runs, ns, prog_id=7, observed=None, method="kernel"):
    """`runs` and `observed` are per minute."""
    return (
        make_program_series("runs_total", make_counter(runs), "", prog_id)
        | make_program_series("run_seconds_total", make_counter(runs * ns / 1e9), "", prog_id)
        | make_program_series(
            "observations_total", make_counter(observed or runs), f'method="{method}"', prog_id
        )
    )


def make_event_series(event, per_run, runs):
    label = f'event="{event}"'
    counts = make_program_series("events_total", make_counter(per_run * runs), label)
    return counts | make_program_series("event_runs_total", make_counter(runs), label)


def make_sample_series(samples):
    return (
        make_program_series("self_events_total", make_counter(4e6), 'event="cycles"')
        | make_program_series("self_events_total", make_counter(2e6), 'event="instructions"')
        | make_program_series("observations_total", make_counter(samples), 'method="sample"')
    )


def assert_rule_and_panel(series, rule, panel, value, scale=1):
    """Assert that `rule` and `panel`, times `scale`, round to `value`, or are empty for None."""
    queries = [rule, panels.get_queries(panels.load_panels()[panel], program="lb")[0]]
    samples = {} if value is None else {"{}": value}
    check_rules(series, "20m", {f"round(sum({q}) * {scale}, 0.001)": samples for q in queries})


def test_the_example_configuration_is_valid():
    run_promtool("check", "config", DEPLOY / "prometheus/prometheus.yml")


def test_the_cpu_share_sums_clones_and_divides_by_the_cpus():
    clones = make_program_series("cpu_seconds_total", make_counter(30)) | make_program_series(
        "cpu_seconds_total", make_counter(30), "", 8
    )
    series = clones | make_host_series("online_cpus", "4x40")
    assert_rule_and_panel(series, "instance:bpfstat_cpu_share:rate5m", "fleet/Busiest host", 0.25)


@pytest.mark.parametrize(
    ("series", "ns"),
    [
        (make_run_series(600, 100) | make_run_series(200, 500, prog_id=8), 200),
        (make_run_series(600, 100, prog_id=""), 100),
        (make_run_series(600, 100, observed=20), 100),
        (make_run_series(600, 100, observed=19), None),
        (make_run_series(600, 100, method="sample"), None),
        (make_run_series(600, 1) | make_program_series("below_resolution", "1x40"), None),
        (
            make_run_series(600, 0)
            | make_program_series("below_resolution", "1x40")
            | make_run_series(600, 100, 8),
            50,
        ),
    ],
    ids=["clones", "by name", "100 seen", "95 seen", "samples", "unresolved", "one unresolved"],
)
def test_time_per_run(series, ns):
    assert_rule_and_panel(
        series, "program:bpfstat_run_seconds:mean5m", "program/Time per run", ns, scale=1e9
    )


# The events were on the PMU for different shares of the runs.
EVENTS = make_event_series("cycles", 200, runs=600) | make_event_series(
    "instructions", 400, runs=300
)


def test_events_divide_by_their_own_runs():
    series = make_run_series(600, 100, method="probe") | make_event_series(
        "instructions", 400, runs=300
    )
    assert_rule_and_panel(
        series, "program_event:bpfstat_events_per_run:mean5m", "program/Events per run", 400
    )


@pytest.mark.parametrize("dashboard", ["fleet", "program"])
@pytest.mark.parametrize(
    ("series", "ipc"),
    [
        (EVENTS | make_run_series(600, 100, method="probe") | make_sample_series(20), 2),
        (EVENTS | make_run_series(600, 100, method="probe", observed=19), None),
        (make_run_series(600, 100) | make_sample_series(20), 0.5),
        (make_run_series(600, 100) | make_sample_series(19), None),
    ],
    ids=["probe first", "too few runs", "samples", "too few samples"],
)
def test_ipc(series, ipc, dashboard):
    assert_rule_and_panel(
        series, "program:bpfstat_ipc:mean5m", f"{dashboard}/Instructions per cycle", ipc
    )


@pytest.mark.parametrize(("runs", "median"), [(600, 150), (19, None)])
def test_quantiles(runs, median):
    series = make_run_series(runs, 150, method="probe")
    for edge, count in {"1e-07": 0, "2e-07": runs, "+Inf": runs}.items():
        series |= make_program_series(
            "run_duration_seconds_bucket", make_counter(count), f'le="{edge}"'
        )
    rule = 'program:bpfstat_run_duration_seconds:quantile5m{quantile="0.5"}'
    assert_rule_and_panel(series, rule, "program/Run time quantiles", median, scale=1e9)


def make_cpu_series(cpus):
    return make_program_series("cpu_seconds_total", make_counter(60 * cpus)) | make_host_series(
        "online_cpus", "4x40"
    )


def make_cost_change(before, after, ids=(7, 8), newest="", runs=600):
    """Return 160 minutes of series whose ns per run go from `before` to `after` at minute 130."""
    first = {
        "runs_total": runs,
        "observations_total": runs,
        "run_seconds_total": runs * before / 1e9,
    }
    second = first | {"run_seconds_total": runs * after / 1e9}
    series = make_program_series("newest_id", newest, prog_id="") if newest else {}
    for metric in (*first, "memory_bytes"):
        label = 'method="kernel"' * (metric == "observations_total")
        old, new = first.get(metric, 0), second.get(metric, 0)
        if ids[0] == ids[1]:
            values = f"{make_counter(old, 129)} {130 * old:.12f}+{new:.12f}x30"
            series |= make_program_series(metric, values, label, ids[0])
        else:
            series |= make_program_series(metric, f"{make_counter(old, 129)} stale", label, ids[0])
            series |= make_program_series(metric, f"_x130 {make_counter(new, 30)}", label, ids[1])
    return series


def make_coverage(share, runs):
    return make_run_series(runs, 100) | make_program_series(
        "coverage_ratio", f"{share}x40", 'event="cycles"'
    )


def make_unprobed(reason, values="1x40"):
    return make_program_series("unprobed", values, f'reason="{reason}"')


def make_fill_ratio(values, kind="hash"):
    return make_host_series(
        "map_fill_ratio", values, f'map_id="3",map_name="flows",map_type="{kind}"'
    )


BUILD_INFO = make_host_series("build_info", "1x5 stale", 'version="1"')
# Each alert's cases: the series, and whether it fires at their end.
ALERTS = {
    "BpfstatCpuHigh": {
        "an eighth": (make_cpu_series(0.5), True),
        "a twentieth": (make_cpu_series(0.2), False),
    },
    "BpfstatCostRegressed": {
        "by id": (make_cost_change(100, 150), True),
        "by name": (make_cost_change(100, 150, ("", ""), "7x129 8x30"), True),
        "no reload by id": (make_cost_change(100, 150, (7, 7)), False),
        "no reload by name": (make_cost_change(100, 150, ("", ""), "7x160"), False),
        "a tenth more": (make_cost_change(1000, 1100), False),
        "a few nanoseconds": (make_cost_change(10, 20), False),
        "too few runs": (make_cost_change(100, 150, runs=10), False),
    },
    "BpfstatProgramUnprobed": {
        "no BTF": (make_unprobed("no_btf"), True),
        "tail-called": (make_unprobed("tail_called"), False),
        "recent": (make_unprobed("too_hot", "_x30 1x10"), False),
    },
    "BpfstatCoverageLow": {
        "few runs": (make_coverage(0.05, 600), True),
        "off the PMU": (make_coverage(0, 1e9), True),
        "subsampled high run rate": (make_coverage(0.01, 1e9), False),
        "exact": (make_coverage(1, 600), False),
        "idle": (make_coverage(0.05, 0), False),
    },
    "BpfstatMapNearlyFull": {
        "a hash map": (make_fill_ratio("0.95x40"), True),
        "below the threshold": (make_fill_ratio("0.85x40"), False),
        "an LRU map": (make_fill_ratio("1x40", "lru_percpu_hash"), False),
        "a ring": (make_fill_ratio("1x40", "ringbuf"), False),
    },
    "BpfstatMapFillingUp": {
        "in three hours": (make_fill_ratio("0.56+0.002x40"), True),
        "in six hours": (make_fill_ratio("0.6+0.001x40"), False),
        "filled once": (make_fill_ratio("0x10 0.7x30"), False),
        "nearly full already": (make_fill_ratio("0.91+0.002x40"), False),
        "an LRU map": (make_fill_ratio("0.56+0.002x40", "lru_hash"), False),
    },
    "BpfstatRingBufferFull": {
        "unread": (make_fill_ratio("0.98x40", "ringbuf"), True),
        "bursts": (make_fill_ratio("0.98x37 0.1 0.98 0.98", "ringbuf"), False),
        "a hash map": (make_fill_ratio("1x40"), False),
    },
    "BpfstatStalled": {
        "ageing": (make_host_series("collection_age_seconds", make_counter(60)), True),
        "fresh": (make_host_series("collection_age_seconds", "0.1x40"), False),
    },
    "BpfstatDown": {
        "bpfstat's job": (BUILD_INFO | {f"up{{{HOST_LABELS}}}": "1x5 0x35"}, True),
        "up": (BUILD_INFO | {f"up{{{HOST_LABELS}}}": "1x40"}, False),
        "another job": (BUILD_INFO | {'up{job="node",instance="h"}': "0x40"}, False),
    },
    "BpfstatConfigReloadFailed": {
        "failed": (make_host_series("config_last_reload_successful", "0x40"), True),
        "fixed": (make_host_series("config_last_reload_successful", "0x30 1x10"), False),
    },
}


@pytest.mark.parametrize(("alert", "case"), [(a, case) for a in ALERTS for case in ALERTS[a]])
def test_alert(alert, case):
    series, fires = ALERTS[alert][case]
    firing = f'count by (instance) (ALERTS{{alertname="{alert}",alertstate="firing"}})'
    eval_time = "160m" if alert == "BpfstatCostRegressed" else "40m"
    check_rules(series, eval_time, {firing: {'{instance="h"}': 1} if fires else {}})


def test_every_alert_has_firing_and_non_firing_cases():
    outcomes = {alert: {fires for _, fires in cases.values()} for alert, cases in ALERTS.items()}
    assert outcomes == {rule["alert"]: {True, False} for rule in load_rules() if "alert" in rule}


def test_a_regression_is_described_with_its_size():
    labels = {"job": "j", "instance": "h", "prog_name": "lb", "prog_type": "xdp"}
    annotations = {
        "summary": "A BPF program costs more per run since it was reloaded.",
        "description": "A run of lb on h takes 1.50 times as long as before the program was "
        "reloaded.",
    }
    alert = {"exp_labels": labels | {"severity": "warning"}, "exp_annotations": annotations}
    expected = {"alertname": "BpfstatCostRegressed", "exp_alerts": [alert]}
    check_rules(make_cost_change(100, 150), "160m", {}, [expected])


def test_the_rules_include_hooks():
    def make_series(name, labels, values):
        return {f'bpfstat_{name}{{instance="h",{labels}}}': values}

    given_series = (
        make_series("online_cpus", "", "2x20")
        | make_series("hook_cpu_seconds_total", 'hook="syscall"', "0+30x20")
        | make_series("program_cpu_seconds_total", 'prog_name="p",prog_type="t"', "0+30x20")
        | make_series("owner_cpu_seconds_total", 'owner="a",part="hooks"', "0+30x20")
        | make_series("owner_cpu_seconds_total", 'owner="a",part="process"', "0+15x20")
        | make_series("cgroup_cpu_seconds_total", 'cgroup="c",owner="a"', "0+15x20")
    )
    expected = {
        "instance:bpfstat_cpu_share:rate5m": 0.5,
        'owner:bpfstat_cpu_seconds:rate5m{owner="a"}': 0.75,
        'cgroup:bpfstat_cpu_seconds:rate5m{cgroup="c"}': 0.25,
    }
    check_rules(given_series, "10m", {f"sum({rule})": {"{}": n} for rule, n in expected.items()})
