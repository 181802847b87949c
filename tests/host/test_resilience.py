"""The daemon and the commands survive transient faults, and detect short-lived programs."""

import errno
import itertools
import json
import os
import resource
import signal
import subprocess
import threading
import time

import pytest
from prometheus_client import CollectorRegistry, generate_latest

from bpfskel import loaded
from bpfstat.collectors.statistics import calibrator
from bpfstat.discover.finders.processes import ProcessFinder, get_owner_name
from bpfstat.exporter.prometheus import SnapshotCollector
from bpfstat.model.costs import Part
from bpfstat.model.counters import CPU_SECONDS, RUNS, Method
from bpfstat.model.metrics import INTERNAL_ERRORS
from bpfstat.pipeline.hook_shares import HookShares
from bpfstat.pipeline.profiles.symbolizer import Symbolizer
from tests.support import targets
from tests.support.daemon import BPFSTAT, Scrape, run_bpfstat, wait_until
from tests.support.discovery import Discovery
from tests.support.traffic import Traffic


@pytest.mark.parametrize("limit", [0, 8])
def test_serve_survives_descriptor_exhaustion_while_programs_load(limit, load, serve):
    first, daemon = load("work_20000"), serve()
    with Traffic(first, batch=100, pause=0.002):
        before = daemon.wait_until("program_cpu_seconds_total", prog_id=first.id)
    pid = daemon.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limits[1]))
    late = load("work_20000")
    time.sleep(3)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    with Traffic(late, batch=100, pause=0.002):
        scrape = daemon.wait_until("program_cpu_seconds_total", prog_id=late.id, seconds=15)
    assert not scrape.select("method_unavailable", method="sample")
    assert not scrape.find_decreased_since(before)
    assert "Traceback" not in daemon.log


def test_signals_do_not_break_calibration(load, watch):
    done = threading.Event()

    def send_signals():
        while not done.wait(0.0002):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    target, sender = load("work_1000"), threading.Thread(target=send_signals)
    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: None)
    engine = watch(all_programs=False)
    sender.start()
    try:
        engine.configure()
    finally:
        done.set()
        sender.join()
        signal.signal(signal.SIGUSR1, previous_handler)
    target.run(10)
    assert (
        engine.get_run_count(target),
        engine.take_snapshot().unavailable.keys() - {Method.PROBE},
    ) == (
        10,
        set(),
    )


def test_serve_starts_under_a_stream_of_sighups(serve):
    daemon = serve(preexec_fn=lambda: signal.signal(signal.SIGHUP, signal.SIG_IGN))
    while "serving" not in daemon.log:
        assert daemon.process.poll() is None, daemon.log
        daemon.process.send_signal(signal.SIGHUP)
        time.sleep(0.001)
    assert {sample.labels["method"] for sample in daemon.scrape().select("method_unavailable")} <= {
        "probe"
    }


def test_sampling_continues_if_the_statistics_are_refused(load, watch, monkeypatch):
    def raise_eperm():
        raise PermissionError(errno.EPERM, "refused")

    monkeypatch.setattr(loaded, "enable_statistics", raise_eperm)
    target, engine = load("work_20000"), watch()
    target.run(10_000)
    counters = engine.get_row(target).counters
    assert (RUNS in counters, counters[CPU_SECONDS] > 0) == (False, True)
    assert engine.take_snapshot().unavailable[Method.KERNEL] == "refused"


@pytest.mark.parametrize(
    ("owner", "method", "component"),
    [
        (ProcessFinder, "__call__", "search_processes"),
        (HookShares, "__init__", "attribution"),
        (Symbolizer, "symbolize_stacks", "profiler"),
    ],
)
def test_an_internal_error_affects_only_its_component(
    owner, method, component, load, watch, monkeypatch, caplog
):
    engine, messages = watch(profile_stacks=100), itertools.count()

    def raise_bug(*_):
        raise KeyError(next(messages))

    def get_error_count():
        return sum(
            series.value
            for series in engine.take_snapshot().series
            if (series.metric, series.labels) == (INTERNAL_ERRORS, (component,))
        )

    with monkeypatch.context() as patch:
        patch.setattr(owner, method, raise_bug)
        target = load("work_0")
        engine.wait_until(lambda: get_error_count() >= 2)
        target.run(10)
        assert engine.get_run_count(target) == 10
    registry = CollectorRegistry()
    registry.register(SnapshotCollector(engine.take_snapshot))
    errors = Scrape(generate_latest(registry).decode()).select("internal_errors_total")
    assert [sample.labels["component"] for sample in errors if sample.value] == [component]
    assert [record.levelname for record in caplog.records if component in record.message] == [
        "ERROR"
    ]
    assert bool(engine.take_snapshot().profile.gap) == (component == "profiler")
    owner_label = get_owner_name(os.getpid())
    engine.wait_until(lambda: (owner_label, Part.PROGRAMS) in engine.take_snapshot().costs.owners)


def test_a_reload_that_lowers_max_programs_removes_series(load, serve, tmp_path):
    for _ in range(10):
        load("work_0")
    (config := tmp_path / "bpfstat.yml").write_text("max_programs: 100")
    daemon = serve("--config", config)
    assert len(daemon.scrape().select("program_info")) >= 10
    config.write_text("max_programs: 3")
    daemon.reload()
    assert len(daemon.scrape().select("program_info")) == 4


def test_the_default_daemon_exports_the_support_of_the_default_events(serve):
    default, probing = serve(), serve("-b", "all")
    for event in ("cycles", "instructions"):
        expected = probing.scrape().get_value("event_supported", event=event)
        assert default.scrape().get_value("event_supported", event=event) == expected is not None
    assert "cannot count" not in default.log


def test_the_statistics_are_recalibrated_at_a_high_run_rate(load, watch, monkeypatch):
    target, engine = load("work_1000"), watch(budget=0.01)
    with Traffic(target):
        engine.wait_until(lambda: engine.get_row(target).coverage.get("runs", 0) < 1)
        monkeypatch.setattr(calibrator, "RECALIBRATION_SECONDS", 0.1)
        calibrations = engine.get_collector("kernel")._calibrator.history.cold
        calibrations.clear()
        engine.wait_until(lambda: len(calibrations) >= 2)
        assert engine.get_row(target).coverage.get("runs", 0) < 1


def test_a_program_loaded_for_half_a_second_is_exported_by_name(serve):
    daemon = serve()
    daemon.scrape()
    for _ in range(3):
        time.sleep(0.37)
        with targets.load("work_20000") as transient, Traffic(transient, batch=20, pause=0.001):
            time.sleep(0.5)
        wait_until(lambda: not targets.is_loaded(transient.id))
        labels = {"prog_id": transient.id, "prog_name": "work_20000"}
        assert daemon.scrape().get_value("program_runs_total", **labels) > 0


def test_a_busy_program_displaces_idle_ones_past_the_cap(load, serve):
    for _ in range(30):
        load("work_0")
    daemon = serve("--max-programs=20")
    daemon.scrape()
    busy = load("work_20000")
    with Traffic(busy, batch=100, pause=0.002):
        scrape = daemon.wait_until("program_runs_total", prog_id=busy.id, seconds=15)
    assert len(scrape.select("program_info")) == 21


def test_stat_counts_every_run_of_a_program_that_its_command_loads():
    command = targets.build_transient_program_command(
        "a_name_that_is_too_long_for_the_kernel", pause=0.5
    )
    flags = "-b", "a_name_*", "-e", "runs", "-j", "--log-fd", 1, "-r", 2
    result = run_bpfstat("stat", *flags, "--", *command)
    assert (result.returncode, float(json.loads(result.stdout)["counter-value"])) == (0, 1000)


def test_a_selector_that_never_matches_fails_and_keeps_the_earlier_result(tmp_path):
    (result_path := tmp_path / "result").write_text("earlier")
    result = run_bpfstat("stat", "-b", "no_such_*", "-o", result_path, "--", "true")
    assert (result.returncode, result_path.read_text()) == (255, "earlier")
    assert "no loaded program matches" in result.stderr


def test_a_separator_need_not_be_text(load, tmp_path):
    target, result_path = load("work_0"), tmp_path / "result"
    flags = ["-b", str(target.id), "-e", "runs", "-x", os.fsdecode(b"\xff"), "-o", result_path]
    result = subprocess.run([*BPFSTAT, "stat", *flags, "--timeout", "100"], capture_output=True)
    assert (result.returncode, b"\xffruns\xff" in result_path.read_bytes()) == (0, True)


def test_a_command_has_one_thread_and_its_workload_the_users_environment(load):
    script = "ls /proc/$PPID/task; echo ${OPENBLAS_NUM_THREADS-unset}"
    environment = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    result = run_bpfstat("stat", "-b", load("work_0").id, "--", "sh", "-c", script, env=environment)
    assert result.stdout.split()[1:] == ["unset"]


def test_a_new_agent_is_named_though_the_search_is_rate_limited(load, keep, monkeypatch):
    discovery, target = keep(Discovery()), load("work_0")
    search = discovery.attachments._owner_searches[0]
    monkeypatch.setattr(search._rate_limiter, "is_available", lambda: False)
    code = "import time; print(); time.sleep(99)"
    agent = keep(targets.spawn_python(code, pass_fds=[target.fd]))
    target.close()
    discovery.run_pass()
    assert discovery.attachments.get_labels(target.id)[0] == get_owner_name(agent.pid)
