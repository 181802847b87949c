"""Dashboards and the DaemonSet's settings, against real daemons that probe nothing."""

import re
from functools import partial

from tests.monitoring import panels, pods
from tests.monitoring.server import Prometheus
from tests.support.daemon import wait_until
from tests.support.maps import OwnedMap
from tests.support.targets import load_without_btf
from tests.support.traffic import Traffic

PROBE_PANELS = {"Run time heat map", "Run time quantiles", "Events per run", "Discarded readings"}
PMU_PANELS = {"fleet/Instructions per cycle", "program/Instructions per cycle"}


def test_without_probes_every_panel_has_data_or_an_explanation(load, keep, serve):
    keep(Traffic(load("work_1000"), pause=0.002))
    keep(load("tiny_tracer", "tracers").attach("sched_process_exit"))  # Activates a hook.
    keep(OwnedMap("hash", 10))
    daemons = {job: serve("--group-by", job, "--budget", 100) for job in ("id", "name")}
    prometheus = keep(Prometheus(daemons))
    expected_empty = {f"program/{title}" for title in PROBE_PANELS} | {
        "fleet/Selected but not probed"
    }
    if not daemons["id"].scrape().get_value("event_supported", event="cycles"):
        expected_empty |= PMU_PANELS
    if daemons["id"].scrape().select("cgroups_unavailable"):
        expected_empty.add("fleet/CPU by cgroup")

    for job in daemons:
        variables = {"job": job, "program": "work_1000"}
        prometheus.wait_until_only_empty(expected_empty, panels.list_all_queries(**variables))
        for name in ("fleet/Probed programs", "program/Hosts with a probe"):
            panel = panels.load_panels()[name]
            assert wait_until(
                partial(prometheus.get_values, *panels.get_queries(panel, **variables))
            ) == [0]
            assert "-b" in panel["fieldConfig"]["defaults"]["mappings"][0]["options"]["0"]["text"]
    assert all(
        panels.load_panels()[name]["fieldConfig"]["defaults"]["noValue"] != "No data"
        for name in expected_empty
    )

    for variable in (
        v for dashboard in panels.load_dashboards() for v in dashboard["templating"]["list"]
    ):
        if variable["type"] == "query":
            selector, label = re.fullmatch(
                r"label_values\((.*), (\w+)\)", variable["query"]
            ).groups()
            assert prometheus.get(
                f"label/{label}/values", **{"match[]": panels.substitute_variables(selector)}
            )
    assert prometheus.get_rule_errors() == []


def test_the_daemon_set_stays_under_2000_series_however_many_names_there_are(keep, serve):
    programs = [keep(load_without_btf(f"many_{index}")) for index in range(400)]
    daemon = serve(*pods.get_arguments())
    daemon.wait_until("programs_over_cap")
    for program in programs:
        program.run(100)
    assert 110 * 8 < len(daemon.scrape().samples) < 2000
