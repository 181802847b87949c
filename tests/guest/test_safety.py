"""The crash guards on real kernels, and releasing programs."""

import os
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from bpfskel import loaded, native
from bpfskel.loaded import ObjectKind
from bpfstat.collectors.probes import lifecycle
from bpfstat.discover.kernel import get_running_kernel
from bpfstat.model.counters import CPU_SECONDS, RUNS, Method
from bpfstat.model.reasons import Reason
from tests.support.daemon import wait_until
from tests.support.targets import Chain, is_loaded, list_kernel_objects, load_without_btf
from tests.support.traffic import Traffic
from tests.support.watching import Watch


def wait_for_probe_result(engine, target):
    """Return the reason why `target` has no probe, or None once it is probed."""
    engine.wait_until(lambda: engine.get_reason(target) is not Reason.PENDING)
    return engine.get_reason(target)


@pytest.mark.guests("all")
def test_the_kernels_fixes_are_recognised(guest):
    kernel = get_running_kernel()
    assert kernel.frees_trampolines_safely
    assert kernel.frees_probes_safely == (guest == "newest")
    assert kernel.guards_against_recursion == kernel.types_the_task == (guest != "5.10")


@pytest.mark.guests("5.10", "6.1", "6.12", "newest")
def test_dangerous_targets_are_refused_before_any_probe_is_loaded(guest, load, watch):
    is_old_kernel = guest in ("5.10", "6.1")
    expected = {
        load("on_lsm", "tracers"): Reason.UNSAFE_TYPE if guest == "5.10" else None,
        load("no_parameters"): Reason.UNSAFE_PROTOTYPE if is_old_kernel else None,
        load("on_sched_switch", "tracers"): Reason.TRACING_PROGRAM if is_old_kernel else None,
    }
    if guest != "5.10":  # 5.10 lacks this program type.
        expected[load("sleepable")] = None if guest == "newest" else Reason.UNSAFE_SLEEPABLE
    engine = watch(*expected)
    assert {target: wait_for_probe_result(engine, target) for target in expected} == expected
    engine.collect()
    probe_counts = engine._host.catalog.count_probes()
    assert all(
        probe_counts[target.id] == (0 if reason else 2) for target, reason in expected.items()
    )


def test_links_close_back_to_back_and_before_the_programs(load, watch, monkeypatch):
    target = load("work_0")
    engine = watch(target)
    engine.wait_until_probed(target)
    closed, close = [], os.close

    def record_close(fd):
        closed.append(os.readlink(f"/proc/self/fd/{fd}").removeprefix("anon_inode:"))
        close(fd)

    with monkeypatch.context() as patch:
        patch.setattr(native.os, "close", record_close)
        engine.probes.pop(target.id).close()
    assert closed == ["bpf_link", "bpf_link", "bpf-prog", "bpf-prog"]


def test_only_the_main_function_is_probed_so_others_can_be_replaced(load, watch, keep):
    target = load("calls_a_global")
    engine = watch(target)
    engine.wait_until_probed(target)
    extension = load("extension", "tracers", replaces=(target, "replaceable"))
    keep(extension.attach())
    target.run(10)
    assert engine.get_run_count(target) == 10


def test_new_programs_are_probed_after_a_delay_and_excluded_ones_never(load, keep):
    engine = keep(Watch("all", exclude=["work_1000"]))
    new_program, excluded, self_test = load("work_0"), load("work_1000"), load("xdp_pass")
    engine.wait_until_probed(new_program)
    age = time.clock_gettime(time.CLOCK_BOOTTIME) - engine.programs[new_program.id].loaded_at
    assert age >= lifecycle.SETTLING_SECONDS >= 2
    engine.run_for(1)
    assert set(engine.probes) == {new_program.id}
    assert engine.get_row(excluded).unprobed == []
    assert engine.get_row(self_test).unprobed == [Reason.LIBXDP_SELF_TEST]


def test_no_foreign_object_stays_open_and_no_map_is_opened_or_looked_up(watch, keep, monkeypatch):
    chain = keep(Chain())
    before = {path.name for path in Path("/proc/self/fd").iterdir()}
    foreign_ids, opened, open_by_id = list_kernel_objects(), set(), loaded.open_by_id

    def record_open(kind, object_id):
        opened.update([object_id] * (kind is ObjectKind.MAP))
        return open_by_id(kind, object_id)

    monkeypatch.setattr(loaded, "open_by_id", record_open)
    for library in (native.get_libbpf(), native.get_libbpf_holding_gil()):
        monkeypatch.setattr(library, "bpf_map_lookup_elem", None)
    engine = watch("all")
    engine.wait_until_probed(chain.entry)
    for fd in {path.name for path in Path("/proc/self/fd").iterdir()} - before:
        if Path("/proc/self/fd", fd).exists():
            fdinfo = loaded.read_fdinfo(fd)
            assert int(fdinfo.get("prog_id", 0)) not in foreign_ids[ObjectKind.PROGRAM]
            assert int(fdinfo.get("map_id", 0)) not in foreign_ids[ObjectKind.MAP]

    engine.wait_until(lambda: engine.get_row(chain.callee).unprobed == [Reason.TAIL_CALLED])
    assert not opened & foreign_ids[ObjectKind.MAP]
    chain.entry.run(7)
    assert engine.get_run_count(chain.entry) == 7


@pytest.mark.guests("5.10", "6.12", "newest", "arm64")
def test_a_tail_called_program_does_not_look_idle(watch, keep):
    chain = keep(Chain())
    engine = watch("chain_*")
    engine.wait_until_probed(chain.entry, chain.callee)
    assert engine.get_row(chain.callee).counters == {}
    engine.wait_until(lambda: engine.get_row(chain.callee).unprobed)
    with Traffic(chain.entry, batch=200) as traffic:
        engine.wait_until(lambda: CPU_SECONDS in engine.get_row(chain.callee).counters)
    callee = engine.get_row(chain.callee)
    assert (callee.method, callee.unprobed) == (Method.SAMPLE, [Reason.TAIL_CALLED])
    assert RUNS not in callee.counters
    assert engine.get_run_count(chain.entry) == traffic.runs

    chain.callee.run(3)
    assert (engine.get_run_count(chain.callee), engine.get_row(chain.callee).unprobed) == (3, [])


@pytest.mark.guests("all")
def test_a_program_and_its_maps_are_freed_when_the_owner_closes_it(load, watch):
    target = load("map_heavy")
    [map_id] = loaded.get_program_info(target.fd).map_ids
    engine = watch(target, interval=3600)
    engine.wait_until_probed(target)
    target.close()
    release_seconds = engine.wait_until(
        lambda: not is_loaded(target.id) and not is_loaded(map_id, ObjectKind.MAP)
    )
    assert release_seconds < 10
    assert engine.get_row(target) is None


def test_a_command_that_prints_without_a_pause_releases_programs_too(load, watch):
    target = load("work_0")
    engine = watch(target, all_programs=False)
    engine.wait_until_probed(target)
    target.close()
    wait_until(lambda: engine.collect() or not is_loaded(target.id), seconds=10)


@pytest.mark.guests("5.10", "6.12", "newest")
@pytest.mark.slow
def test_two_daemons_count_equally_release_programs_and_leak_nothing(load, serve, keep):
    unloaded, kept, without_btf = load("work_0"), load("work_1000"), keep(load_without_btf("bare"))
    before = list_kernel_objects()
    daemons = first, second = [serve("-b", "all", "--budget", 100) for _ in range(2)]
    for daemon in daemons:
        daemon.wait_until_probed(unloaded)
        daemon.wait_until_probed(kept)
    for target in (unloaded, kept, without_btf):
        target.run(123)
    for scrape in (daemon.scrape() for daemon in daemons):
        runs = {
            sample.labels["prog_name"]: sample.value
            for sample in scrape.select("program_runs_total")
        }
        assert runs == {"work_0": 123, "work_1000": 123, "bare": 123}
        assert scrape.get_value("program_unprobed", prog_id=without_btf.id, reason="no_btf") == 1

    unloaded.close()
    wait_until(lambda: not is_loaded(unloaded.id), seconds=10)
    for scrape in (daemon.scrape() for daemon in daemons):
        assert scrape.get_value("program_runs_total", prog_id=unloaded.id) == 123
        assert not scrape.select("program_memory_bytes", prog_id=unloaded.id)

    # Each holds two probes, and neither has probed the other's programs.
    links = (
        loaded.open_by_id(ObjectKind.LINK, link_id) for link_id in loaded.iter_ids(ObjectKind.LINK)
    )
    with ExitStack() as stack:
        kinds = [loaded.read_fdinfo(stack.enter_context(link).fd)["link_type"] for link in links]
    assert kinds.count("tracing") == 2 * 2 * 2
    first.stop(signal.SIGKILL)
    time.sleep(3)
    kept.run(1)
    assert second.scrape().get_value("program_run_duration_seconds_count", prog_id=kept.id) == 124
    assert second.stop() == 0
    wait_until(lambda: all(ids <= before[kind] for kind, ids in list_kernel_objects().items()))
