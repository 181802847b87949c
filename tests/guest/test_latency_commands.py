"""Histograms and filters through the commands."""

import json
import sys

import pytest

from tests.support.daemon import run_bpfstat
from tests.support.targets import PROGRAMS

RUN_SCRIPT = """if True:
    import os, sys
    from bpfskel.programs import ProgramFd
    for cpu, times in enumerate(sys.argv[2:]):
        os.sched_setaffinity(0, {cpu})
        ProgramFd(int(sys.argv[1])).run(int(times))
"""


def run_with_workload(target, runs_by_cpu, *arguments):
    workload = [sys.executable, "-c", RUN_SCRIPT, target.fd, *runs_by_cpu]
    result = run_bpfstat(*arguments, "-b", target.id, "--", *workload, pass_fds=[target.fd])
    assert result.returncode == 0, result.stderr
    return result


@pytest.mark.guests("icount")
def test_a_bimodal_program_shows_two_peaks(load):
    histogram = json.loads(run_with_workload(load("alternating"), [1000], "latency", "-j").stdout)
    peaks = sorted(histogram["buckets"], key=lambda bucket: -bucket["count"])[:2]
    assert {peak["le_ns"] for peak in peaks} == {1024, 16384}
    assert [peak["count"] for peak in peaks] == pytest.approx([500, 500], abs=10)
    assert histogram["count"] == 1000


@pytest.mark.slow
def test_each_invocation_has_its_own_dropped_count(load, serve, tmp_path):
    target, config = load("work_0"), tmp_path / "config.yml"
    config.write_text(
        f"select: {target.id}\nbudget: 100\nfunctions: [hrtimer_nanosleep]\n"
        "filters:\n  every: cpu >= 0\n  none: cpu > 99\n  tasks: uid == 0\n"
    )
    daemon = serve("--config", config)
    daemon.wait_until_probed(target)

    stat = run_with_workload(target, [30, 12], "stat", "-x,", "-e", "runs", "--filter", "cpu == 1")
    rows = [line.split(",") for line in stat.stderr.splitlines()]
    assert [(row[0], row[2]) for row in rows] == [("12", "runs"), ("30", "dropped")]
    latency = run_with_workload(target, [30, 12], "latency", "--filter", "cpu == 0")
    assert "count: 30" in latency.stdout
    assert "dropped: 12" in latency.stdout

    scrape = daemon.wait_until("function_duration_seconds_count", function="hrtimer_nanosleep")
    for name, matched in (("every", 84), ("none", 0)):
        assert scrape.get_value("filter_runs_total", filter=name) == matched
        assert scrape.get_value("filter_dropped_total", filter=name) == 84 - matched
    assert scrape.get_value("filter_run_duration_seconds_count", filter="every") == 84
    assert scrape.get_value("filter_refused", filter="tasks", prog_id=target.id) == 1
    scrape.check_with_promtool()


def test_a_kernel_function_is_timed_only_in_the_command():
    function, command = "__task_pid_nr_ns", [PROGRAMS / "calls", "getppid", 321]
    histogram = json.loads(
        run_bpfstat("latency", "-T", function, "-n", "-j", "--", *command).stdout
    )
    assert 321 <= histogram["count"] <= 326  # Process startup adds a few calls.


@pytest.mark.guests("icount")
def test_an_extension_and_its_probe_are_not_counted_into_a_sum_again(load, keep):
    extended = load("work_0")
    extension = load("extension", "tracers", replaces=(extended, "work_0"))
    keep(extension.attach())
    # The replaced program has no probe, so it falls back to kernel statistics.
    stat = run_with_workload(
        extended, [1000], "stat", "-x,", "-e", "runs,cpu-clock", "-b", extension.id
    )
    runs, milliseconds = (float(line.split(",")[0]) for line in stat.stderr.splitlines()[-2:])
    assert (runs, milliseconds) == (1000, pytest.approx(20, rel=0.015))
    reasons = {
        program["id"]: program["reason"]
        for program in json.loads(run_bpfstat("list", "--json").stdout)
    }
    assert reasons == {extended.id: "replaced", extension.id: None}


@pytest.mark.guests("5.10")
def test_an_extension_of_an_unknown_program_invalidates_a_sum_once_it_runs(load, keep):
    extended = load("calls_a_global")
    extension = load("extension", "tracers", replaces=(extended, "replaceable"))

    def measure_total_runs():
        stat = run_with_workload(extended, [10], "stat", "-x,", "-e", "runs", "-b", extension.id)
        return stat.stderr.splitlines()[-1].split(",")[0]

    assert measure_total_runs() == "10"
    keep(extension.attach())
    assert measure_total_runs() == "<not counted>"
