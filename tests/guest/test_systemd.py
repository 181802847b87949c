"""The shipped unit under real systemd."""

import gzip
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest

from tests.monitoring.promtool import check_rules
from tests.support import profiles
from tests.support.chains import TracingChain
from tests.support.daemon import Scrape, get_exporter_pid, read_process_status, wait_until
from tests.support.hooks import WORKLOAD
from tests.support.maps import NO_PREALLOC, OwnedMap
from tests.support.service import CONFIG, download, get, get_unit_property, run_service, scrape
from tests.support.targets import run_shell
from tests.support.traffic import Traffic

pytestmark = pytest.mark.guests("6.1")

CAPABILITIES = {"DAC_OVERRIDE": 1, "NET_ADMIN": 12, "SYS_PTRACE": 19, "SYS_ADMIN": 21, "SYSLOG": 34}
CAPABILITIES |= {"CHOWN": 0, "KILL": 5, "SETGID": 6, "SETUID": 7}


def get_labels(program_id):
    (info,) = scrape().select("program_info", prog_id=program_id)
    return info.labels


def assert_only_an_overflowing_map_alerts():
    """Evaluate the shipped rules on a real scrape, held constant for longer than any `for`."""

    def get_complete_scrape():
        result = scrape()
        return result.select("map_entries", map_name="overflowing") and result

    with OwnedMap("lpm_trie", 2, "overflowing", NO_PREALLOC) as table:
        table.insert(range(2))
        result = wait_until(get_complete_scrape, 90)
    assert result.select("map_entries", map_name="unnamed", map_type="lpm_trie")  # from systemd
    series = {}
    for sample in result.samples:
        pairs = ",".join(f"{key}={json.dumps(value)}" for key, value in sample.labels.items())
        series[f"{sample.name}{{{pairs}}}"] = f"{sample.value:f}x35"
    expected = {'{alertname="BpfstatMapNearlyFull",map_name="overflowing"}': 1}
    check_rules(series, "35m", {"count by (alertname, map_name) (ALERTS)": expected})


@pytest.fixture
def programs(load):
    """Yield the ids of a program that only a pin holds, and of two on devices."""
    with load("work_1000") as pinned:
        pin = Path("/sys/fs/bpf/only_pinned")
        pinned.pin(pin)
    on_device = load("xdp_guard")
    run_shell(
        f"ip link add watched type dummy && bpftool net attach xdp id {on_device.id} dev watched"
    )
    in_netns = load("at_xdp", "hooks")
    run_shell(
        f"ip netns add blue && ip netns exec blue bpftool net attach xdp id {in_netns.id} dev lo"
    )
    yield pinned.id, on_device.id, in_netns.id
    run_shell("ip netns del blue")
    pin.unlink()
    run_shell("ip link del watched")


@pytest.mark.timeout(400)
@pytest.mark.slow
def test_the_unit_can_name_hooks_and_helpers_but_cannot_change_the_kernels_settings(keep):
    keep(TracingChain("raw_tp"))
    with run_service("web: {enable_pprof: true}\n"):
        root = f"/proc/{get_unit_property('MainPID')}/root"
        paths = "/proc/sys/kernel /proc/sysrq-trigger /proc/irq /proc/bus /proc/fs /sys/kernel"
        for path in (*paths.split(), "/sys/fs/bpf", "/sys/fs/cgroup", "/sys/kernel/tracing"):
            assert os.statvfs(root + path).f_flag & os.ST_RDONLY, path
        assert not os.stat(f"{root}/proc/kcore").st_size

        with subprocess.Popen([WORKLOAD, "getppid", "600000"]) as workload:
            try:
                hook = {"hook": "raw_tracepoint"}
                wait_until(lambda: scrape().get_value("hook_cpu_seconds_total", **hook), 60)
            finally:
                workload.kill()
        with profiles.run_busy_xdp("xdp_maps"):
            assert b"htab_map" in gzip.decompress(download("/debug/pprof/profile?seconds=2"))


@pytest.mark.timeout(400)
def test_the_service_starts_reloads_restarts_and_stops(load, programs):
    (pinned, on_device, in_netns), target, added = programs, load("arithmetic"), load("work_0")
    with run_service("select: arithmetic\nbudget: 100\n", "WatchdogSec=20\nRestartSec=0\n"):
        assert get("/-/ready") == "ready\n"
        assert get_labels(target.id)["method"] == "probe"
        pid = get_unit_property("MainPID")
        status = read_process_status(pid)
        assert "0" not in status["Uid"].split()
        assert int(status["CapEff"], 16) == sum(1 << bit for bit in CAPABILITIES.values())
        exporter = read_process_status(get_exporter_pid(pid))
        assert set(exporter["Uid"].split()) == {"65534"}
        assert {int(exporter[f"Cap{kind}"], 16) for kind in ("Inh", "Prm", "Eff", "Amb")} == {0}

        target.run(1009)
        assert scrape().get_value("program_runs_total", prog_id=target.id) == 1009
        assert not scrape().select("method_unavailable")
        with Traffic(added):
            samples = {"prog_id": added.id, "method": "sample"}
            wait_until(lambda: scrape().get_value("program_observations_total", **samples))
        wait_until(lambda: get_labels(target.id)["owner"] == "job.service")
        wait_until(lambda: get_labels(pinned)["owner"] == "/sys/fs/bpf/only_pinned")
        wait_until(lambda: get_labels(on_device)["attached_to"] == "xdp:watched")
        wait_until(lambda: get_labels(in_netns)["attached_to"] == "xdp:lo@blue")
        own_cgroup = "cgroup:/system.slice/bpfstat.service"
        wait_until(lambda: scrape().select("program_info", attached_to=own_cgroup))
        assert scrape().get_value(
            "cgroup_cpu_seconds_total", cgroup="job.service", owner="job.service"
        )
        assert_only_an_overflowing_map_alerts()

        CONFIG.write_text(
            "budget: 100\nselect: [arithmetic, {programs: work_0, events: page-faults}]\n"
        )
        run_shell("systemctl reload bpfstat")
        wait_until(lambda: get_labels(added.id)["method"] == "probe")
        target.run(13), added.run(17)
        after = scrape()
        assert after.get_value("program_runs_total", prog_id=target.id) == 1022
        event_runs = after.select("program_event_runs_total", event="page-faults")
        assert [(sample.labels["prog_id"], sample.value) for sample in event_runs] == [
            (str(added.id), 17)
        ]

        CONFIG.write_text("budgte: 1\n")
        run_shell("! systemctl reload bpfstat")
        assert scrape().get_value("config_last_reload_successful") == 0
        assert get_labels(added.id)["method"] == "probe"
        assert "did you mean 'budget'" in run_shell("journalctl --unit bpfstat --priority err")
        assert (get_unit_property("MainPID"), get_unit_property("NRestarts")) == (pid, "0")

        # Reading a pipe without a writer hangs the collecting loop, and leaves the server running.
        CONFIG.unlink()
        os.mkfifo(CONFIG)
        os.kill(int(pid), signal.SIGHUP)
        writer = os.open(CONFIG, os.O_WRONLY)
        try:
            CONFIG.unlink()
            CONFIG.write_text("")
            wait_until(lambda: Scrape(get("/metrics")).get_value("collection_age_seconds") > 2)
            wait_until(
                lambda: (
                    get_unit_property("NRestarts") == "1"
                    and get_unit_property("SubState") == "running"
                ),
                120,
                1,
            )
        finally:
            os.close(writer)
        assert "Watchdog timeout" in run_shell("journalctl --unit bpfstat")
        assert scrape().get_value("config_last_reload_successful") == 1
    assert (get_unit_property("Result"), get_unit_property("ExecMainStatus")) == ("success", "0")
