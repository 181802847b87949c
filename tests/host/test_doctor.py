"""`bpfstat doctor` on the host, whichever methods its kernel supports."""

import json
import os
import re
from pathlib import Path

from bpfstat.collectors.samples.streams import SamplingEvent
from bpfstat.config.events import parse_events
from tests.support.daemon import run_bpfstat
from tests.support.users import NOBODY, run_bpfstat_as


def parse_checks(result):
    checks = json.loads(result.stdout)["checks"]
    return {(check["section"], check["name"]): check for check in checks}


def test_doctor_agrees_with_the_daemon(load, serve):
    target = load("work_0")
    scrape = serve("-b", target.id).scrape()
    result = run_bpfstat("doctor", "--json")
    checks = parse_checks(result)
    assert result.returncode == 0
    for method in ("kernel", "sample", "probe"):
        check, is_available = (
            checks["methods", method],
            not scrape.select("method_unavailable", method=method),
        )
        assert (check["verdict"] == "ok", not check["remedy"]) == (is_available, is_available)
    has_cycles = bool(scrape.get_value("event_supported", event="cycles"))
    assert (checks["events", "cycles"]["verdict"] == "ok") == has_cycles


def test_without_privileges_doctor_reports_missing_capabilities_and_the_guards():
    result = run_bpfstat_as(NOBODY, "doctor", "--json")
    checks = parse_checks(result)
    assert (result.returncode, result.stderr) == (1, "")
    assert "CAP_SYS_ADMIN" in checks["host", "listing programs"]["remedy"]
    assert checks["privileges", "CAP_SYS_ADMIN"]["verdict"] == "no"
    assert checks["privileges", "CAP_DAC_OVERRIDE"]["verdict"] == "ok"
    assert checks["methods", "probe"]["verdict"] == "unknown"
    assert checks["crash guards", "sleepable programs"]["verdict"] != "unknown"


def test_without_libbpf_doctor_names_the_package_and_still_checks_events():
    result = run_bpfstat_as([], "doctor", libbpf=False)
    assert (result.returncode, result.stderr) == (1, "")
    assert "apt install libbpf1" in " ".join(result.stdout.split())
    assert "  ok       page-faults\n" in result.stdout
    assert max(map(len, result.stdout.splitlines())) <= 80


def test_doctor_detects_a_low_descriptor_limit_and_a_pid_namespace():
    prefix = "prlimit", "--nofile=200", "unshare", "--pid", "--fork", "--mount-proc"
    checks = parse_checks(run_bpfstat_as(prefix, "doctor", "--json", "-e", "faults"))
    assert "LimitNOFILE" in checks["limits", "open files"]["remedy"]
    assert checks["privileges", "pid namespace"]["verdict"] == "limited"
    assert [name for section, name in checks if section == "events"] == ["faults"]


def test_the_locked_memory_verdict_predicts_whether_rings_can_be_mapped(keep, load):
    load("work_0")
    # This ring exhausts root's perf_event_mlock_kb limit, as another agent's would.
    mlock_limit_kib = int(Path("/proc/sys/kernel/perf_event_mlock_kb").read_text()) * os.cpu_count()
    [[clock]] = parse_events(["cpu-clock"])
    keep(SamplingEvent(clock, -1, 10**9, 1024 << mlock_limit_kib.bit_length(), pid=0))

    def run_limited(limit_kib, capability, *arguments):
        prefix = "prlimit", f"--memlock={limit_kib << 10}", "setpriv"
        return run_bpfstat_as((*prefix, f"--bounding-set={capability}"), *arguments)

    def run_doctor(limit_kib, capability):
        checks = parse_checks(
            run_limited(limit_kib, capability, "doctor", "--json", "-e", "faults")
        )
        return checks["limits", "locked memory"], checks["methods", "sample"]

    memory, sample = run_doctor(64, "-ipc_lock")
    assert (memory["verdict"], sample["verdict"]) == ("limited", "no")
    assert "CAP_IPC_LOCK" in memory["remedy"]
    assert "locked memory" in sample["remedy"]
    required_kib = int(re.search(r"take (\d+) KiB", memory["detail"])[1])
    for limits in ((64, "+ipc_lock"), (required_kib, "-ipc_lock")):
        assert [check["verdict"] for check in run_doctor(*limits)] == ["ok", "ok"]
        result = run_limited(*limits, "profile", "--", "true")
        assert result.returncode == 0, result.stderr


def test_enosys_from_perf_event_open_suggests_cap_perfmon():
    strace = "strace", "-f", "-o", "/dev/null", "-e", "inject=perf_event_open:error=ENOSYS"
    checks = parse_checks(run_bpfstat_as(strace, "doctor", "--json", "-e", "faults"))
    for check in (checks["methods", "sample"], checks["events", "faults"]):
        assert (check["verdict"], "CAP_PERFMON" in check["remedy"]) == ("no", True)


def test_a_misspelt_event_gets_a_suggestion():
    result = run_bpfstat("doctor", "-e", "cylces")
    assert (result.returncode, result.stdout) == (1, "")
    assert "cycles" in result.stderr
