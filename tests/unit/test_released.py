"""Files that a release wrote or accepted still load fully. tests/released is never edited."""

import pytest

from bpfstat.cli.compare.changes import find_changes
from bpfstat.cli.compare.saved import read_result
from bpfstat.cli.main import build_parser
from bpfstat.config.daemon import load_config
from bpfstat.config.filters import parse_filter
from tests.harness import CHECKOUT
from tests.support.stat import invoke_cli

DIRECTORY = CHECKOUT / "tests/released/0.1.0"
# For each file and program: nanoseconds per run, runs, and the events that have a cost.
RESULTS = {
    "plain.json": {"(sum)": (539.4195, 8700, "time context-switches cpu-migrations page-faults")},
    "per-program.json": {
        "demo_checksum": (538.6419, 16700, "time page-faults"),
        "demo_connection_tracker": (6147.4851, 16700, "time page-faults"),
        "demo_policy": "only sampled",
        "demo_router": (1313.4604, 16700, "time page-faults"),
    },
    "repeat.json": {
        "demo_checksum": (425.9587, 4400, "time page-faults"),
        "demo_router": (1225.6335, 4400, "time page-faults"),
    },
    "intervals.json": {"demo_checksum": (578.0978, 12600, "time page-faults")},
    "same-name.json": {"demo_checksum": (562.1915, 17800, "time")},
}


@pytest.mark.parametrize("name", RESULTS)
def test_saved_results_yield_the_expected_costs(name):
    lines = read_result(str(DIRECTORY / name))
    assert len(lines) == len((DIRECTORY / name).read_text().splitlines())
    changes = list(find_changes(lines, lines))

    def summarize_cost(program, cost):
        events = " ".join(change.event for change in changes if change.program == program)
        return cost if isinstance(cost, str) else (round(cost.per_run, 4), cost.measured, events)

    costs = {change.program: change.old for change in changes if change.event == "time"}
    assert {program: summarize_cost(program, cost) for program, cost in costs.items()} == RESULTS[
        name
    ]


@pytest.mark.parametrize(
    ("name", "row"),
    [
        ("repeat.json", "demo_checksum time (ns) 425.96 425.96 +0.0% +-8.2% within noise"),
        ("same-name.json", "demo_checksum time (ns) 562.19 562.19 +0.0% merges 2 programs"),
    ],
)
def test_saved_results_show_their_standard_error_and_merged_programs(name, row, capfd):
    outcome = invoke_cli(capfd, f"compare {DIRECTORY / name} {DIRECTORY / name} --fail-above 10%")
    assert (outcome.status, outcome.out.splitlines()[1].split()) == (0, row.split())


def test_every_setting_keeps_its_meaning():
    config = load_config(
        build_parser().parse_args(["serve", "--config", str(DIRECTORY / "bpfstat.yml")])
    )
    settings, measurement = config.settings, config.measurement
    assert [
        ([s.text for s in rule.selectors], [[e.label for e in g] for g in rule.events])
        for rule in measurement.rules
    ] == [
        (["xdp_lb"], [["page-faults"], ["cycles", "instructions"]]),
        (["cil_*"], [["cpu-migrations"]]),
    ]
    assert [s.text for s in measurement.exclude] == ["type:lsm", "tag:0123456789abcdef"]
    assert measurement.filters == {"web": parse_filter("comm == nginx, uid != 0")}
    assert [function.name for function in measurement.functions] == ["vfs_read"]
    assert (settings.interval, settings.budget, measurement.max_programs) == (0.25, 0.025, 700)
    assert (measurement.raw, settings.isolated_cpus, measurement.group_by) == (True, True, "name")
    assert config.web_listen_address == (("127.0.0.1", 10436), ("::1", 10437))
    assert config.web_telemetry_path == "/bpf"
    assert list(config.web_config_file.users) == [b"prometheus"]
    assert (config.log_level, config.log_format) == ("warn", "logfmt")
