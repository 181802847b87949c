"""The catalog and the label searches on real kernels."""

import errno
import os
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from bpfskel import loaded
from bpfskel.cloner import ProgramCloner
from bpfskel.maps import Map
from bpfskel.native import check_result, get_libbpf
from bpfskel.skeleton import OBJECTS, Skeleton
from bpfstat.discover import attachments, search
from bpfstat.discover.catalog import get_probe_map_name
from bpfstat.discover.finders.pins import get_pinned_program
from bpfstat.discover.finders.processes import ProcessFinder
from bpfstat.discover.iterators import open_iterator
from tests.support.discovery import Discovery, disable_search_limits, limit_spare_descriptors
from tests.support.targets import (
    PROGRAMS,
    Chain,
    load_without_btf,
    open_tracing_event,
    pin_to_cpus,
    run_shell,
    spawn_python,
)

OWN_COMM = Path("/proc/self/comm").read_text().strip()
BPFFS = Path("/sys/fs/bpf")
# Sets its comm to argv[1], and closes the descriptor argv[2] on SIGUSR1.
HOLDER_SCRIPT = """if True:
    import os, signal, sys
    with open("/proc/self/comm", "w") as name:
        name.write(sys.argv[1])
    signal.signal(signal.SIGUSR1, lambda *_: os.close(int(sys.argv[2])))
    print()
    while True:
        signal.pause()
"""


@pytest.fixture
def discovery(keep, monkeypatch):
    """Emulation makes searches slow, so they get a whole CPU. Only a change repeats a search."""
    disable_search_limits(monkeypatch)
    monkeypatch.setattr(attachments, "_CHECK_SECONDS", 0.1)
    monkeypatch.setattr(search, "_DELAY_SECONDS", (0,))
    return keep(Discovery())


@pytest.fixture
def pin():
    paths = []

    def pin(descriptor, name):
        paths.append(BPFFS / name)
        check_result(get_libbpf().bpf_obj_pin(descriptor.fd, os.fsencode(paths[-1])))
        return paths[-1]

    yield pin
    for path in paths:
        path.unlink(missing_ok=True)


def spawn_holder(name, descriptor):
    return spawn_python(HOLDER_SCRIPT, name, descriptor.fd, pass_fds=[descriptor.fd])


def test_a_name_alone_does_not_mark_a_program_as_own(discovery, load, keep):
    user_programs = [load(f"bpfstat_{name}", "namesakes") for name in ("enter", "time", "empty")]
    user_programs += [
        keep(load_without_btf("bpfstat_leave")),
        load("demo_policy", "demo", directory=OBJECTS),
    ]
    load("bpfstat_empty", "empty", directory=OBJECTS)
    programs, _ = discovery.catalog.refresh()
    assert {program.id for program in programs if not program.own} == {
        program.id for program in user_programs
    }
    assert len(programs) == len(user_programs) + 3  # The iterator has two programs.


@pytest.mark.guests("5.10", "6.12", "newest")
def test_a_cloned_probe_is_marked_as_own_and_identifies_its_target(discovery, load, keep):
    first, target = load("work_0"), load("work_1000")
    shared = Map.create_array("shared", np.dtype("u8"), 1)
    array = Map.create_array(get_probe_map_name(target.id), np.dtype("u8"), 1)
    counts = array.map_records(np.dtype("u8"), 1)
    skeleton = keep(Skeleton("marked", PROGRAMS))
    skeleton.use_map("counts", keep(shared))
    skeleton.set_attach_target("bpfstat_enter", "work_0", first)
    skeleton.load()
    discovery.catalog.refresh()
    function_id = discovery.catalog.programs[target.id].function_id
    copy = ProgramCloner(skeleton, "bpfstat_enter").load(target, function_id, {"counts": array})
    keep(array), keep(keep(copy).attach())
    target.run(5)
    [program], _ = discovery.catalog.refresh()
    assert (program.own, program.probe_target_id, counts[0]) == (True, target.id, 5)
    assert target.id in discovery.catalog.get_owned_ids()
    target.close()
    assert target.id not in discovery.catalog.get_owned_ids()


def test_the_catalog_has_the_addresses_of_loaded_programs_only(discovery, load):
    target = load("calls_a_subprogram")
    discovery.catalog.refresh()
    symbols = run_shell("grep 'bpf_prog_.*subprogram' /proc/kallsyms").splitlines()
    starts = {start for start, _ in discovery.catalog.code[target.id]}
    assert len(starts) == 2
    assert starts == {int(line.split()[0], 16) for line in symbols}
    target.close()
    discovery.catalog.refresh()
    assert target.id not in discovery.catalog.code


def test_the_owner_follows_descriptor_transfers_exits_and_restarts(discovery, load, pin):
    target = load("work_0")
    path = pin(target, "work")
    discovery.wait_for_labels(target, OWN_COMM)
    with spawn_holder("first", target) as first:
        target.close()
        discovery.wait_for_labels(target, "first")
        with loaded.open_pinned(path) as reopened, spawn_holder("second", reopened):
            reopened.close()
            run_shell(f"kill -USR1 {first.pid}")
            discovery.wait_for_labels(target, "second")
    discovery.wait_for_labels(target, str(path))
    with loaded.open_pinned(path) as reopened, spawn_holder("restarted", reopened):
        reopened.close()
        discovery.wait_for_labels(target, "restarted")


def test_processes_are_not_searched_while_nothing_changes(discovery, load, pin, monkeypatch):
    held, pinned = load("work_0"), load("work_1000")
    path = pin(pinned, "work")
    pinned.close()
    discovery.wait_for_labels(pinned, str(path))
    discovery.wait_for_labels(held, OWN_COMM)
    monkeypatch.setattr(ProcessFinder, "__call__", lambda *_: pytest.fail("searched again"))
    for _ in range(5):
        time.sleep(0.15)
        discovery.run_pass()


def test_labels_can_be_disabled_and_enabled(discovery, keep):
    chain = keep(Chain())
    discovery.wait_for_labels(chain.callee, OWN_COMM, "tail_call:chain_entry")
    discovery.attachments.find_labels = False
    new_program = keep(load_without_btf())
    discovery.run_pass()
    assert discovery.attachments.get_labels(chain.callee.id) == ("", "tail_call:chain_entry")
    assert discovery.attachments.get_labels(new_program.id) == ("", "")
    discovery.attachments.find_labels = True
    discovery.wait_for_labels(chain.callee, OWN_COMM, "tail_call:chain_entry")
    discovery.wait_for_labels(new_program, OWN_COMM)


@pytest.mark.guests("5.10", "6.12", "newest", "arm64")
def test_pins_are_found_without_opening_them(discovery, load, pin, keep):
    chain, tracer = keep(Chain()), load("tiny_tracer", "tracers")
    with tracer.attach("sched_process_exit") as link:
        array, program, link_pin = map(pin, (chain.stages, chain.entry, link), "apl", strict=True)
    chain.close(), tracer.close()
    kprobe = int(Path("/sys/bus/event_source/devices/kprobe/type").read_text())
    open_counter = keep(open_tracing_event(kprobe, 0, b"bpf_obj_get_user"))
    keep(pin_to_cpus(0))

    discovery.wait_for_labels(chain.entry, str(program))
    discovery.wait_for_labels(tracer, str(link_pin), "tracepoint:sched_process_exit")
    assert [get_pinned_program(path) for path in (array, array, BPFFS / "absent")] == [None] * 3
    assert open_counter.read()[0] == 0
    assert get_pinned_program(link_pin) == tracer.id
    assert open_counter.read()[0] == 1
    with limit_spare_descriptors(0):
        assert get_pinned_program(link_pin) == tracer.id


def test_a_callee_has_its_entrys_attach_points_through_every_level(discovery, load, keep, pin):
    outer, inner = keep(Chain()), keep(Chain())
    outer.stages.put(0, inner.entry)
    inner.stages.put(0, outer.entry)  # This closes a cycle.
    run_shell("ip link add d0 type dummy && tc qdisc add dev d0 clsact")
    keep(ExitStack()).callback(run_shell, "ip link del d0")
    run_shell(f"tc filter add dev d0 ingress bpf da pinned {pin(outer.entry, 'entry')}")
    for callee in (outer.callee, inner.entry, inner.callee):
        discovery.wait_for_labels(callee, OWN_COMM, "tc:d0:ingress,tail_call:chain_entry")
    assert discovery.attachments.get_callers(inner.callee.id) == {inner.entry.id}

    caller = load("calls_a_global")
    run_shell(f"tc filter add dev d0 egress bpf da pinned {pin(caller, 'caller')}")
    extension = load("extension", "tracers", replaces=(caller, "replaceable"))
    keep(extension.attach())
    discovery.wait_for_labels(extension, OWN_COMM, "tc:d0:egress,program:calls_a_global")

    run_shell("tc filter del dev d0 ingress")
    discovery.wait_for_labels(inner.callee, OWN_COMM, "tail_call:chain_entry")


@pytest.mark.parametrize("spare_count", range(4))
def test_emfile_neither_loses_programs_nor_changes_labels(spare_count, discovery, load, keep, pin):
    chain, unloaded, tracer = keep(Chain()), load("work_0"), load("tiny_tracer", "tracers")
    keep(tracer.attach("sched_process_exit"))
    path = pin(chain.entry, "entry")
    chain.entry.close()
    expected = {
        chain.entry: (str(path), ""),
        chain.callee: (OWN_COMM, "tail_call:chain_entry"),
        tracer: (OWN_COMM, "tracepoint:sched_process_exit"),
    }
    for target, labels in expected.items():
        discovery.wait_for_labels(target, *labels)
    catalog, searches = discovery.catalog, discovery.attachments
    before, newly_loaded = dict(catalog.programs), load("map_heavy")
    unloaded.close()
    searches.track(before.values(), ())  # This makes every search due.
    with limit_spare_descriptors(spare_count):
        for task in searches.tasks.values():
            task(catalog.programs, 10)
        try:
            searches.track(*catalog.refresh())
        except OSError as error:
            assert (error.errno, catalog.programs) == (errno.EMFILE, before)
        else:
            assert catalog.programs[newly_loaded.id].function == "map_heavy"
    assert {target: searches.get_labels(target.id) for target in expected} == expected
    discovery.wait_for_labels(newly_loaded, OWN_COMM, seconds=5)
    assert unloaded.id not in catalog.programs


def test_emfile_is_not_mistaken_for_missing_iterator_support():
    for spare_count in range(10):
        with ExitStack() as stack, limit_spare_descriptors(spare_count):
            try:
                assert None not in open_iterator(stack)
                return
            except OSError as error:
                assert error.errno == errno.EMFILE
    pytest.fail("ten descriptors were not enough")
