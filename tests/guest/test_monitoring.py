"""Dashboards, rules and the DaemonSet's settings, against real daemons with probes."""

import subprocess
import urllib.request
from pathlib import Path

import pytest

from tests.monitoring import panels, pods
from tests.monitoring.promtool import load_rules
from tests.monitoring.server import Prometheus
from tests.support.maps import OwnedMap
from tests.support.targets import Chain, load_without_btf, run_shell
from tests.support.traffic import Traffic


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_every_panel_and_rule_has_data_except_ipc_without_a_pmu(load, keep, serve):
    # A shorter program would at times be below the resolution of an emulated clock.
    flags = "-b", "work_20000,no_btf", "-e", "cycles,instructions,faults", "--budget", 5
    keep(load_without_btf("no_btf"))
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+pids")  # systemd does the same.
    keep(load("tiny_tracer", "tracers").attach("sched_process_exit"))  # This puts a hook in use.
    keep(OwnedMap("hash", 10))
    keep(Traffic(load("work_20000"), batch=200, pause=0.05))
    daemons = {job: serve("--group-by", job, *flags) for job in ("id", "name")}
    # The interval caps the scrape timeout, and an emulated scrape can take more than 1 s.
    prometheus = keep(Prometheus(daemons, interval="5s"))
    records = {rule["record"] for rule in load_rules() if "record" in rule}

    for job in daemons:
        series = {name: [f'{name}{{job="{job}"}}'] for name in records}
        series["alert"] = [f'ALERTS{{alertname="BpfstatProgramUnprobed",job="{job}"}}']
        prometheus.wait_until_only_empty({"program:bpfstat_ipc:mean5m"}, series)
        prometheus.wait_until_only_empty(
            {"fleet/Instructions per cycle", "program/Instructions per cycle"},
            panels.list_all_queries(job=job, program="work_20000"),
        )
    assert prometheus.get_rule_errors() == []


@pytest.mark.slow
def test_a_pod_measures_a_cilium_like_host_in_few_series(keep, serve):
    pins = Path("/sys/fs/bpf/cilium_like")
    pins.mkdir()
    try:
        chains = [keep(Chain()) for _ in range(100)]
        for index, chain in enumerate(chains):
            chain.entry.pin(pins / f"entry_{index}")
            chain.entry.run(10)
        keep(Traffic(chains[-1].entry, batch=200, pause=0.01))
        probed = ",".join(str(chain.entry.id) for chain in chains[-3:])
        daemon = serve(
            *pods.get_arguments(), "-b", probed, prefix=pods.build_confinement_prefix("base")
        )

        daemon.wait_until("program_run_duration_seconds_count", prog_name="chain_entry")
        scrape = daemon.wait_until("program_cpu_seconds_total", prog_name="chain_callee")
        assert [
            sample.value for sample in scrape.select("program_instances", prog_type="sched_cls")
        ] == [100, 100]
        assert scrape.select("method_unavailable") == []
        assert len(scrape.samples) < 150

        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            with opener.open(
                daemon.url + pods.get_container("base")[kind]["httpGet"]["path"]
            ) as response:
                assert response.status == 200
    finally:
        run_shell(f"rm -r {pins}")


@pytest.mark.slow
def test_the_labels_overlay_finds_pins_and_other_users_processes(keep, serve):
    pin = Path("/sys/fs/bpf/only_pinned")
    with load_without_btf("only_pinned") as pinned, load_without_btf("held") as held:
        pinned.pin(pin)
        holder = keep(
            subprocess.Popen(["cat"], stdin=subprocess.PIPE, user=65534, pass_fds=[held.fd])
        )
    try:
        daemon = serve(*pods.get_arguments(), prefix=pods.build_confinement_prefix("labels"))
        assert daemon.wait_until("program_info", prog_name="only_pinned", owner=pin)
        assert daemon.wait_until("program_info", prog_name="held", owner=holder.args[0])
    finally:
        pin.unlink()
