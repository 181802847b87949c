"""Owners and attach points whose discovery needs more than a program's descriptor."""

import ctypes  # noqa: TID251
import os
from contextlib import ExitStack
from pathlib import Path

import pytest

from bpfskel import loaded, perf
from bpfskel.native import check_result, get_libbpf
from bpfskel.skeleton import Skeleton
from bpfstat.discover import attachments, workloads
from bpfstat.model.counters import LINK_MISSES
from tests.support.discovery import Discovery, disable_search_limits
from tests.support.hooks import attach_netfilter, attach_to_perf_event, create_cgroup
from tests.support.targets import (
    PROGRAMS,
    Chain,
    Target,
    mount_private_bpffs,
    run_shell,
    spawn_python,
)

OWN_COMM = Path("/proc/self/comm").read_text().strip()
SLEEP_SCRIPT = "import signal; print(); signal.pause()"
BPF_F_LINK, BPF_STRUCT_OPS = 1 << 13, 44
POD_UID = "0b6e1c52-7d1f-4f0a-9c3e-5a1d2e3f4a5b"


@pytest.fixture
def discovery(keep, monkeypatch):
    """Emulation makes searches slow, so they get a whole CPU."""
    disable_search_limits(monkeypatch)
    monkeypatch.setattr(attachments, "_CHECK_SECONDS", 0.1)
    return keep(Discovery())


def test_a_callee_and_a_directory_of_pins_have_one_owner(discovery, keep, load):
    chain, other, directory = keep(Chain()), load("work_0"), keep(mount_private_bpffs()) / "cilium"
    (directory / "devices/eth0").mkdir(parents=True)
    chain.entry.pin(directory / "devices/eth0/entry"), other.pin(directory / "other")
    check_result(get_libbpf().bpf_obj_pin(chain.stages.fd, os.fsencode(directory / "stages")))
    chain.callee.close(), other.close()
    discovery.wait_for_labels(chain.callee, OWN_COMM, "tail_call:chain_entry")
    chain.close()
    discovery.wait_for_labels(chain.callee, str(directory), "tail_call:chain_entry")
    discovery.wait_for_labels(other, str(directory))


def test_a_process_in_a_pod_is_reported_as_the_pod(discovery, keep, load, monkeypatch, tmp_path):
    (tmp_path / f"kube-system_falco-x7k2p_{POD_UID}").mkdir()
    monkeypatch.setattr(workloads, "POD_LOGS", tmp_path)
    target = load("work_0")
    container = keep(create_cgroup(f"kubepods/burstable/pod{POD_UID}/{'ab' * 32}"))
    holder = keep(spawn_python(SLEEP_SCRIPT, pass_fds=[target.fd]))
    (container / "cgroup.procs").write_text(str(holder.pid))
    target.close()
    discovery.wait_for_labels(target, "pod:kube-system/falco-x7k2p")


@pytest.mark.guests("5.10", "6.12", "newest")
def test_a_struct_ops_program_belongs_to_its_maps_holder(discovery, keep):
    with Skeleton("congestion", PROGRAMS) as skeleton:
        skeleton.load()
        get_libbpf().bpf_map__attach_struct_ops.restype = ctypes.c_void_p
        link = ctypes.c_void_p(get_libbpf().bpf_map__attach_struct_ops(skeleton._maps["steady"]))
        assert link
        try:
            programs = [
                get_libbpf().bpf_program__fd(program) for program in skeleton._programs.values()
            ]
            target = Target(os.dup(programs[0]))
            target.close()
            for program in skeleton._programs.values():
                get_libbpf().bpf_program__unload(program)
            discovery.wait_for_labels(target, OWN_COMM, "struct_ops:steady")
        finally:
            get_libbpf().bpf_link__destroy(link)


@pytest.mark.guests("6.12")
@pytest.mark.parametrize("holder", ["map", "link"])
def test_a_struct_ops_program_that_only_a_pin_holds_belongs_to_the_pin(discovery, keep, holder):
    pin = keep(mount_private_bpffs()) / "steady"
    with Skeleton("congestion", PROGRAMS) as skeleton, ExitStack() as stack:
        struct_ops_map = skeleton._maps["steady"]
        if holder == "link":
            check_result(get_libbpf().bpf_map__set_map_flags(struct_ops_map, BPF_F_LINK))
        skeleton.load()
        target = Target(os.dup(get_libbpf().bpf_program__fd(skeleton._programs["threshold"])))
        target.close()
        # Attaching fills the map. The map keeps its programs even after it is detached.
        get_libbpf().bpf_map__attach_struct_ops.restype = ctypes.c_void_p
        link = ctypes.c_void_p(get_libbpf().bpf_map__attach_struct_ops(struct_ops_map))
        assert link
        stack.callback(get_libbpf().bpf_link__destroy, link)
        fd = get_libbpf().bpf_map__fd(struct_ops_map)
        if holder == "link":
            fd = check_result(get_libbpf().bpf_link_create(fd, 0, BPF_STRUCT_OPS, None))
            stack.callback(os.close, fd)
        check_result(get_libbpf().bpf_obj_pin(fd, os.fsencode(pin)))
    discovery.wait_for_labels(target, str(pin), "struct_ops:steady")


@pytest.mark.guests("5.10", "6.12")
def test_a_program_on_a_sampling_event_is_attached(discovery, keep, load, guest):
    target = load("at_sample", "hooks")
    event = perf.PerfEvent(perf.TYPE_SOFTWARE, perf.CPU_CLOCK, cpu=0, sample_period=10**8)
    keep(attach_to_perf_event(target, keep(event), link=guest != "5.10"))
    discovery.wait_for_labels(
        target, OWN_COMM, "perf_event" if guest == "5.10" else "perf_event:cpu-clock"
    )


def test_a_netfilter_program_is_attached(discovery, keep):
    discovery.wait_for_labels(keep(attach_netfilter()), OWN_COMM, "netfilter:ipv4:output")


@pytest.mark.guests("5.10", "6.12")
def test_devices_in_other_namespaces_are_found(discovery, keep, load):
    xdp, tc, pins = load("at_xdp", "hooks"), load("at_tc", "hooks"), keep(mount_private_bpffs())
    xdp.pin(pins / "xdp"), tc.pin(pins / "tc")
    before = os.stat("/proc/thread-self/ns/net").st_ino
    run_shell("ip netns add blue")
    keep(ExitStack()).callback(run_shell, "ip netns del blue")
    run_shell(
        "nsenter --net=/run/netns/blue sh -c '"
        f"ip link set lo xdpgeneric pinned {pins}/xdp && tc qdisc add dev lo clsact && "
        f"tc filter add dev lo egress bpf da pinned {pins}/tc'"
    )
    discovery.wait_for_labels(xdp, OWN_COMM, "xdp:lo@blue")
    discovery.wait_for_labels(tc, OWN_COMM, "tc:lo@blue:egress")
    assert os.stat("/proc/thread-self/ns/net").st_ino == before


# Each thread sleeps inside the probed function, exceeding the kretprobe's maxactive.
SLEEPING_THREADS_SCRIPT = """if True:
    import threading, time
    threads = [threading.Thread(target=time.sleep, args=[2]) for _ in range(40)]
    for thread in threads: thread.start()
    for thread in threads: thread.join()
    print()
"""


@pytest.mark.guests("6.1", "6.12")
def test_the_returns_that_a_kretprobe_loses_are_counted(keep, watch, guest):
    skeleton = keep(Skeleton("hooks", PROGRAMS))
    skeleton.keep_only("at_kprobe")
    skeleton.load()
    program = keep(skeleton.get_program("at_kprobe"))
    program_id = int(loaded.read_fdinfo(program.fd)["prog_id"])
    engine = watch()

    def read_misses():
        [row] = (row for row in engine.get_rows() if row.identity.id == program_id)
        return row.counters.get(LINK_MISSES)

    with loaded.enable_statistics(), skeleton.attach_kprobe("at_kprobe", "hrtimer_nanosleep", True):
        with spawn_python(SLEEPING_THREADS_SCRIPT):
            first, second = read_misses(), read_misses()
        runs = program.get_run_counts()[1]
    if guest == "6.1":  # Its links do not report misses, so the counter must be absent.
        assert first is None
    else:
        assert (first, second) == (40 - runs, 40 - runs)
        assert runs < 20
