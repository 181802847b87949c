"""Memory and fill ratio of real maps, with and without iterators."""

import errno
import json
import mmap
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

import pytest

from bpfskel import loaded
from bpfskel.loaded import ObjectKind
from bpfskel.skeleton import Skeleton
from bpfstat.discover.kernel import get_running_kernel
from bpfstat.discover.maps import catalog, reader
from bpfstat.model.maps import OWN, UncountedReason
from bpfstat.rate_limiter import CpuRateLimiter
from tests.support.discovery import disable_search_limits, limit_spare_descriptors
from tests.support.maps import NO_COMMON_LRU, NO_PREALLOC, MapReader, OwnedMap
from tests.support.targets import PROGRAMS, is_loaded, mount_private_bpffs, pin_to_cpus, run_shell

OWN_COMM = Path("/proc/self/comm").read_text().strip()
KERNELS = ("5.10", "6.1", "6.12", "newest", "arm64")


@pytest.fixture
def readings(keep, monkeypatch):
    """Return two readings. The second simulates a kernel without iterators."""
    disable_search_limits(monkeypatch)
    return keep(MapReader()), keep(MapReader(iterators=False))


@pytest.fixture
def create_map(keep):
    return lambda *arguments, **options: keep(OwnedMap(*arguments, **options))


@pytest.fixture
def firewall(keep):
    skeleton = keep(Skeleton("named_maps", PROGRAMS))
    skeleton.load()
    return skeleton


def get_map_id(skeleton, name):
    with skeleton.get_map(name) as bpf_map:
        return loaded.get_map_info(bpf_map.fd).id


@pytest.mark.guests(*KERNELS)
def test_entries_are_inserts_minus_deletes(readings, create_map, keep):
    inner = create_map("array", 1, key=4)
    listeners = [keep(socket.create_server(("127.0.0.1", 0))) for _ in range(37)]
    maps = [
        *(
            create_map(kind, 1000)
            for kind in ("hash", "percpu_hash", "lru_hash", "lru_percpu_hash")
        ),
        *(create_map("hash", size, flags=NO_PREALLOC) for size in (40, 5000)),
        create_map("percpu_hash", 1000, flags=NO_PREALLOC),
        create_map("lru_hash", 1023, flags=NO_COMMON_LRU),
        create_map("lpm_trie", 1000, flags=NO_PREALLOC),
        *(create_map(kind, 40, key=0) for kind in ("queue", "stack")),
    ]
    for bpf_map in maps:
        bpf_map.insert(range(37)).delete(range(12))
    outer = create_map("hash_of_maps", 100, value=4, inner=inner.fd)
    outer.insert(range(3), struct.pack("I", inner.fd)).delete([0])
    devices = create_map("devmap_hash", 100, key=4, value=4)
    devices.insert(range(37), struct.pack("I", 1)).delete(range(12))
    sockets = create_map("sockhash", 100)
    for index, bpf_map in enumerate(listeners):
        sockets.insert([index], struct.pack("Q", bpf_map.fileno()))
    sockets.delete(range(12))
    stacks = create_map("stack_trace", 100, key=4)
    for reading in readings:
        rows = reading.get_rows()
        for bpf_map in (*maps, devices, sockets):
            assert (rows[bpf_map.id].entries, rows[bpf_map.id].uncounted) == (25, None), rows[
                bpf_map.id
            ]
        assert rows[outer.id].fill == 0.02
        assert (rows[inner.id].entries, rows[inner.id].uncounted) == (None, None)
        assert (rows[stacks.id].entries, rows[stacks.id].uncounted) == (
            None,
            UncountedReason.NO_COUNTER,
        )
    for bpf_map in maps:
        bpf_map.insert(range(100, 110))  # The queue wraps around.
    for reading in readings:
        rows = reading.get_rows()
        assert [rows[bpf_map.id].entries for bpf_map in maps] == [35] * len(maps)


@pytest.mark.guests("5.10", "6.12")
def test_a_map_that_is_too_large_to_count_has_a_reason(readings, create_map):
    small, large = (create_map("hash", size).insert(range(5)) for size in (100, 5000))
    for reading, has_kfunc in zip(
        readings, (get_running_kernel().sums_map_elements, False), strict=True
    ):
        rows = reading.get_rows(buckets=4096)
        assert rows[small.id].entries == 5
        expected = (5, None) if has_kfunc else (None, UncountedReason.TOO_LARGE)
        assert (rows[large.id].entries, rows[large.id].uncounted) == expected


@pytest.mark.guests(*KERNELS)
def test_a_ring_is_read_without_consuming(readings, firewall, keep):
    ring, emit = keep(firewall.get_map("events_for_the_agent")), keep(firewall.get_program("emit"))
    consumer = keep(mmap.mmap(ring.fd, mmap.PAGESIZE))

    def get_unread_bytes():
        return [reading.get_rows()[loaded.get_map_info(ring.fd).id].entries for reading in readings]

    emit.run(10)
    assert get_unread_bytes() == [10240] * 2
    emit.run(100)
    assert get_unread_bytes() == [63 * 1024] * 2
    assert consumer[:8] == bytes(8)
    consumer[:8] = struct.pack("Q", 60 * 1024)
    assert get_unread_bytes() == [3 * 1024] * 2


@pytest.mark.guests(*KERNELS)
def test_memory_agrees_with_bpftool(readings, create_map, firewall):
    growing = create_map("hash", 5000, flags=NO_PREALLOC)
    others = [create_map(kind, 3000, key=4) for kind in ("lru_hash", "array", "percpu_array")]
    arrays = [create_map("prog_array", size, key=4, value=4) for size in (1, 512, 3000)]
    ids = [item.id for item in (growing, *others, *arrays)]
    for reading in readings:
        reading.get_rows()
    growing.insert(range(300))
    bpftool_maps = {item["id"]: item for item in json.loads(run_shell("bpftool -j map show"))}
    for reading in readings:
        rows = reading.get_rows()
        for item in ids:
            assert rows[item].memory == bpftool_maps[item]["bytes_memlock"], rows[item]
            assert (rows[item].type, rows[item].max_entries) == (
                bpftool_maps[item]["type"],
                bpftool_maps[item]["max_entries"],
            )
        assert rows[get_map_id(firewall, "events_for_the_agent")].memory >= 65536
        assert reading.catalog.build_report().nominal == (get_running_kernel().version < (6, 4))


@pytest.mark.guests("6.12", "newest")
def test_memory_agrees_with_the_memory_cgroup(readings, create_map):
    """Per-CPU maps are left out, because the kernel charges their values to the root cgroup."""
    root = Path("/sys/fs/cgroup")
    original_cgroup = root / Path("/proc/self/cgroup").read_text().strip().partition("::/")[2]
    (root / "cgroup.subtree_control").write_text("+memory")
    (group := root / "maps").mkdir()

    def read_memory_current():
        return int((group / "memory.current").read_text())

    (group / "cgroup.procs").write_text("0")
    try:
        for create in (
            lambda: create_map("lru_hash", 100_000, value=64),
            lambda: create_map("array", 100_000, key=4, value=128),
            lambda: create_map("ringbuf", 8 << 20, key=0, value=0),
            lambda: create_map("hash", 8192, flags=NO_PREALLOC, value=960).insert(range(8192)),
        ):
            before = read_memory_current()
            created = create()
            growth = read_memory_current() - before
            assert readings[0].get_rows()[created.id].memory == pytest.approx(growth, rel=0.1), (
                created.kind
            )
    finally:
        (original_cgroup / "cgroup.procs").write_text("0")
        group.rmdir()


@pytest.mark.guests("5.10", "6.12")
def test_names_programs_and_owners(readings, firewall, create_map, keep):
    directory = keep(mount_private_bpffs())
    (directory / "agent").mkdir()
    held = create_map("hash", 10)
    with OwnedMap("hash", 10, "a_name_that_only_the_pin_has") as pinned:
        pinned.pin(directory / "agent/a_name_that_only_the_pin_has")
    for reading in readings:
        rows = reading.get_rows()
        for name in ("connections_by_cookie", "events_for_the_agent", "stages_of_the_firewall"):
            assert rows[get_map_id(firewall, name)].name == name
        assert rows[get_map_id(firewall, "indistinguishable_one")].name == "indistinguishab"
        shared = rows[get_map_id(firewall, "connections_by_address")]
        assert shared[1:5] == (
            "connections_by_address",
            "hash",
            OWN_COMM,
            ("emit", "look_up"),
        )
        assert rows[held.id].owner == OWN_COMM
        assert rows[pinned.id][1:4] == (
            "a_name_that_only_the_pin_has",
            "hash",
            f"{directory}/agent",
        )
        report, programs = (
            reading.catalog.build_report(),
            reading.discovery.catalog.programs.values(),
        )
        assert report.owners[OWN_COMM] == (
            sum(row.memory for row in rows.values() if row.owner == OWN_COMM),
            sum(item.memory for item in programs if item.name in shared.programs),
        )
        assert sum(item.maps for item in report.owners.values()) == report.memory
        assert [row.name for row in rows.values() if row.owner == OWN] == [OWN]


@pytest.mark.guests("5.10", "6.12")
def test_program_arrays_are_never_opened_and_no_map_is_kept(
    readings, create_map, keep, monkeypatch
):
    opened, open_by_id = [], loaded.open_by_id
    monkeypatch.setattr(
        loaded, "open_by_id", lambda *arguments: opened.append(arguments) or open_by_id(*arguments)
    )
    held, plain = create_map("prog_array", 8, key=4, value=4), create_map("hash", 8)
    with OwnedMap("prog_array", 8, key=4, value=4) as pinned:
        pinned.pin(keep(mount_private_bpffs()) / "array")
    with Skeleton("named_maps", PROGRAMS) as skeleton:
        skeleton.load()
        keep(skeleton.get_program("look_up"))
        used = get_map_id(skeleton, "stages_of_the_firewall")
    # Only a message in a socket holds this map, so only an iterator can read its type.
    sender, _receiver = map(keep, socket.socketpair())
    with OwnedMap("prog_array", 8, key=4, value=4) as hidden:
        socket.send_fds(sender, [b"x"], [hidden.fd])
    arrays = {held.id, pinned.id, used, hidden.id}
    assert arrays <= readings[0].get_rows().keys()
    assert arrays - readings[1].get_rows().keys() == {hidden.id}
    assert readings[1].catalog.build_report().unread >= 1
    opened_maps = {object_id for kind, object_id in opened if kind is ObjectKind.MAP}
    assert plain.id in opened_maps
    assert not arrays & opened_maps
    plain.close()
    assert not is_loaded(plain.id, ObjectKind.MAP)
    assert all(plain.id not in reading.get_rows() for reading in readings)


@pytest.mark.guests("5.10", "6.12")
def test_lru_order_is_untouched(readings, create_map):
    """Only the first map exists while bpfstat reads, and both then evict the same keys."""
    remaining_keys = []
    with pin_to_cpus(min(os.sched_getaffinity(0))):
        for active_readings in (readings, ()):
            lru = create_map("lru_hash", 512).insert(range(400))
            assert all(reading.get_rows()[lru.id].entries == 400 for reading in active_readings)
            remaining_keys.append(lru.insert(range(400, 700)).keys())
    assert remaining_keys[0] == remaining_keys[1] != set(range(700))


def test_without_btf_a_held_map_has_its_memory_and_a_reason(create_map, keep, monkeypatch):
    def raise_no_btf():
        raise FileNotFoundError(errno.ENOENT, "no BTF")

    monkeypatch.setattr(reader, "get_running_kernel", raise_no_btf)
    held = create_map("hash", 100).insert(range(5))
    row = keep(MapReader(iterators=False)).get_rows()[held.id]
    assert (row.memory, row.max_entries, row.owner) == (loaded.get_memlock(held.fd), 100, OWN_COMM)
    assert (row.entries, row.uncounted) == (None, UncountedReason.KERNEL_REFUSES)


def test_descriptor_exhaustion_loses_no_map(readings, create_map):
    held = create_map("hash", 100).insert(range(5))
    for reading in readings:
        for spare_count in range(3):
            with suppress(OSError), limit_spare_descriptors(spare_count):
                reading.get_rows()
        row = reading.get_rows()[held.id]
        assert (row.owner, row.entries) == (OWN_COMM, 5)


@pytest.mark.guests("5.10", "6.12")
def test_the_daemon_hides_its_own_maps_and_reuses_a_reading_when_rate_limited(
    create_map, load, watch, monkeypatch
):
    held, target = create_map("hash", 100).insert(range(5)), load("work_0")
    engine = watch(target, maps=True, budget=0.5)

    def collect_report():
        engine.collect()
        return engine.take_snapshot().maps

    def get_entry_count():
        assert {row.owner for row in collect_report().rows} <= {OWN_COMM, OWN}
        return next(row.entries for row in collect_report().rows if row.id == held.id)

    assert get_entry_count() == 5
    engine.wait_until_probed(target)
    held.insert([5])
    assert (get_entry_count(), collect_report().age_seconds) == (6, 0)
    monkeypatch.setattr(CpuRateLimiter, "is_available", lambda _: False)
    read_at = engine.take_snapshot().maps.read_at
    held.insert([6])
    assert (get_entry_count(), collect_report().read_at) == (6, read_at)
    assert collect_report().age_seconds > 0


def test_an_expensive_reading_delays_the_next_by_no_more_than_the_maximum(
    create_map, load, watch, monkeypatch
):
    charge = CpuRateLimiter.charge
    monkeypatch.setattr(CpuRateLimiter, "charge", lambda self, _: charge(self, 1000.0))
    monkeypatch.setattr("bpfstat.collectors.maps._MAX_DELAY_SECONDS", 2.0)
    freed, engine = create_map("hash", 5), watch(load("work_0"), maps=True, budget=0.5)

    def get_fill_ratios():
        engine.collect()
        return {row.id: row.fill for row in engine.take_snapshot().maps.rows}

    assert freed.id in get_fill_ratios()
    freed.close()
    full = create_map("hash", 5).insert(range(5))
    engine.wait_until(lambda: get_fill_ratios().get(full.id) == 1, 20)
    assert freed.id not in get_fill_ratios()


def test_a_map_that_may_not_be_opened_is_listed_without_memory(readings, create_map, monkeypatch):
    def raise_permission_error(_map_id):
        raise PermissionError(errno.EACCES, "forbidden")

    monkeypatch.setattr(catalog, "_open_map", raise_permission_error)
    held = create_map("hash", 100).insert(range(5))
    row = readings[0].get_rows()[held.id]
    assert (row.name, row.memory, row.fill) == ("hash", None, 0.05)
