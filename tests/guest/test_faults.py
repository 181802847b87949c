"""Under injected faults, counters stay monotonic and no resource leaks."""

import os
import random
import resource
import signal
import socket
import subprocess
import time

import pytest

from bpfskel.loaded import ObjectKind
from bpfstat.collectors.probes.probe import Probe
from bpfstat.config.filters import parse_filter
from bpfstat.config.scale import NANOSECONDS
from bpfstat.model.counters import RUNS, Method
from bpfstat.model.histogram import Histogram
from bpfstat.model.reasons import Reason
from tests.harness import perf
from tests.support import soak, targets
from tests.support.daemon import BPFSTAT, wait_until
from tests.support.targets import list_kernel_objects, run_shell, set_online
from tests.support.traffic import Traffic


@soak.extended_timeout
@pytest.mark.guests("5.10", "6.12", "newest")
def test_counters_are_monotonic_across_reloads_and_cpu_hotplug_under_load(load, watch):
    target, rng, start_time = load("work_1000"), random.Random(1), time.monotonic()
    engine, max_counters = watch(), {}
    try:
        with Traffic(target, batch=100, pause=0.001):
            for _ in soak.iter_rounds(16, 300):
                engine.configure(
                    *[target] * (rng.random() < 0.7),
                    events=rng.choice(["faults", "faults,cs,migrations"]),
                    filters={"f": parse_filter("cpu == 0")},
                    budget=rng.choice([0.01, 1]),
                    raw=rng.random() < 0.3,
                )
                set_online(1, rng.random() < 0.5)
                engine.run_for(rng.random() / 5)
                counters = engine.get_row(target).counters
                assert {key: n for key, n in counters.items() if n < max_counters.get(key, 0)} == {}
                max_counters |= counters
    finally:
        set_online(1, True)
    max_bucket = max(Histogram.from_counters(max_counters).counts)
    assert NANOSECONDS.get_edge(max_bucket - 1) < (time.monotonic() - start_time) * 1e9
    assert max_counters[RUNS] > 1000


@soak.extended_timeout
def test_program_churn_leaks_nothing_and_keeps_other_counts_exact(load, watch, caplog):
    persistent = load("work_1000")
    engine = watch("work_*", events="faults", retention=0)
    engine.wait_until_probed(persistent)
    before, fd_count = list_kernel_objects(), soak.count_descriptors()
    for cycle in soak.iter_rounds(30, 2000):
        with targets.load("work_0") as transient:
            persistent.run()
            assert engine.get_run_count(persistent) == cycle + 1
            transient.run()
    engine.wait_until(
        lambda: all(ids <= before[kind] for kind, ids in list_kernel_objects().items()), 60
    )
    assert (soak.count_descriptors(), len(engine.get_rows()), caplog.records) == (fd_count, 1, [])


@soak.extended_timeout
@pytest.mark.slow
def test_sigkill_at_any_time_leaks_no_kernel_objects(load, serve):
    programs, rng = [load("work_0") for _ in range(5)], random.Random(2)
    before = list_kernel_objects()
    for _ in soak.iter_rounds(4, 50):
        with Traffic(programs[0], batch=100, pause=0.01), serve("-b", "all") as daemon:
            # The delay starts at the daemon's first kernel object; nothing can leak earlier.
            wait_until(lambda: list_kernel_objects() != before, seconds=90, pause=0.01)
            time.sleep(rng.uniform(0, 2.5))
            daemon.stop(signal.SIGKILL)
        wait_until(lambda: list_kernel_objects() == before)
    run_counts = programs[0].get_run_counts()
    programs[0].run()
    assert programs[0].get_run_counts() == run_counts  # Statistics are disabled.


@pytest.mark.slow
def test_two_daemons_and_perf_survive_sigstop_and_a_clock_step(load, serve, keep):
    target = load("work_20000")
    daemons = [serve("-b", target.id, "--budget", 100) for _ in range(2)]
    for daemon in daemons:
        daemon.wait_until_probed(target)
    link_count = len(list_kernel_objects()[ObjectKind.LINK])
    command = [perf.ensure_binary(), "stat", "-x,", "-b", str(target.id), "-e", "cpu-clock"]
    perf_process = keep(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    try:
        wait_until(lambda: len(list_kernel_objects()[ObjectKind.LINK]) == link_count + 2)
        time.sleep(0.5)
        daemons[0].process.send_signal(signal.SIGSTOP)
        for offset_seconds in (86400, -86400):
            time.clock_settime(time.CLOCK_REALTIME, time.time() + offset_seconds)
            target.run(500)
            daemons[1].scrape()
        daemons[0].process.send_signal(signal.SIGCONT)
    finally:
        perf_process.send_signal(signal.SIGINT)
    perf_seconds = float(perf_process.stderr.read().split(",")[0]) / 1000
    for scrape in (daemon.scrape() for daemon in daemons):
        assert scrape.get_value("program_runs_total", prog_id=target.id) == 1000
        assert (
            0 < scrape.get_value("program_run_seconds_total", prog_id=target.id) < 2 * perf_seconds
        )


def test_a_target_without_btf_ext_keeps_its_runs(watch, keep, tmp_path):
    object_path = targets.PROGRAMS / "targets.bpf.o"
    run_shell(f"llvm-objcopy -R .BTF.ext -R .rel.BTF.ext {object_path} {tmp_path}/t.bpf.o")
    target = keep(targets.load("work_1000", "t", directory=tmp_path))
    engine = watch(target)
    target.run(9)
    assert (engine.get_run_count(target), engine.get_row(target).unprobed) == (9, [Reason.NO_BTF])


def test_a_program_whose_device_is_deleted_affects_no_other(load, watch):
    run_shell("ip link add near type veth peer name far")
    bound, other = load("xdp_guard", device=socket.if_nametoindex("near")), load("work_0")
    first = watch("all")
    first.wait_until_probed(bound, other)
    run_shell("ip link del near")
    second = watch("all")
    second.wait_until_probed(other)
    other.run(4)
    assert (first.get_run_count(other), second.get_run_count(other)) == (4, 4)
    bound.close()
    first.wait_until(lambda: second.collect() or not targets.is_loaded(bound.id))


def test_a_full_trampoline_blocks_only_that_programs_probe(load, watch, keep):
    saturated, other = load("work_0"), load("work_1000")
    engine = watch(other)
    engine.wait_until_probed(other)
    program, factory = engine.programs[saturated.id], engine.probes[other.id].factory
    with pytest.raises(OSError, match="too long"):
        for _ in range(30):
            keep(Probe(program, factory, {}, timed=True))
    engine.configure(saturated, other)
    saturated.run(3)
    row = engine.get_row(saturated)
    assert (row.unprobed, row.method, row.counters[RUNS]) == (
        [Reason.TRAMPOLINE_FULL],
        Method.KERNEL,
        3,
    )
    assert engine.is_probed(other)


@pytest.mark.slow
def test_a_low_descriptor_limit_blocks_probes_but_not_the_service(load, serve):
    for _ in range(25):
        load("work_0")
    daemon = serve(
        "-b", "all", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (64, 168))
    )
    scrape = daemon.wait_until("program_unprobed", reason="no_resources")
    assert 5 < len(scrape.select("program_info", method="probe")) < 25
    assert len(scrape.select("program_runs_total")) == 25
    assert daemon.log.count("RLIMIT_NOFILE") == 1


def test_cap_bpf_and_cap_perfmon_are_not_enough():
    command = ["setpriv", "--bounding-set=-all,+bpf,+perfmon", *BPFSTAT, "list"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert "CAP_SYS_ADMIN" in result.stderr


def test_a_closed_pipe_terminates_a_command_silently(load):
    target = load("work_0")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as broken_pipe:
        for command_line in (
            f"latency -b {target.id} --timeout 10",
            f"stat -b {target.id} -I 100 --log-fd 1",
        ):
            result = subprocess.run(
                [*BPFSTAT, *command_line.split()], stdout=broken_pipe, stderr=subprocess.PIPE
            )
            assert (result.returncode, result.stderr) == (141, b"")
