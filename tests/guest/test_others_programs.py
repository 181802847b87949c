"""Third-party programs."""

import socket
import subprocess

import pytest

from bpfstat.model.counters import RUNS, Method
from bpfstat.model.reasons import Reason
from tests.support.targets import PROGRAMS, run_shell
from tests.support.watching import Watch

FRAME = b"\xff" * 6 + bytes.fromhex("020000000001 88b5") + bytes(50)


def run_while_watching(engine, command):
    with subprocess.Popen(command, shell=True, stderr=subprocess.PIPE, text=True) as process:
        engine.wait_until(lambda: process.poll() is not None, seconds=90)
        assert (process.returncode, process.stderr.read()) == (0, "")


@pytest.fixture
def veth():
    run_shell(
        "echo 1 > /proc/sys/net/ipv6/conf/default/disable_ipv6 && "
        "ip link add near type veth peer name far && ip link set near up && ip link set far up"
    )
    yield
    run_shell("ip link del near; rm -rf /sys/fs/bpf/xdp /sys/fs/bpf/xdp-filter")


@pytest.mark.guests("6.1", "6.12")
def test_xdp_filter_loads_filters_and_unloads_under_all(veth, keep):
    engine = keep(Watch("all", events="faults"))

    def send_packets(packet_count):
        with socket.socket(socket.AF_PACKET, socket.SOCK_RAW) as sender:
            for _ in range(packet_count):
                sender.sendto(FRAME, ("near", 0))

    def send_and_get_rows(*names):
        before = [engine.get_run_count(name) for name in names]
        send_packets(200)
        engine.wait_until(
            lambda: [engine.get_run_count(name) for name in names] == [n + 200 for n in before]
        )
        return [engine.get_row(name) for name in names]

    # For a single program, libxdp replaces the dispatcher's main function.
    run_while_watching(engine, "xdp-filter load -f ethernet far")
    engine.wait_until(lambda: engine.probes)
    assert engine.get_row("xdp_dispatcher").unprobed == [Reason.PENDING]  # until it has run
    engine.wait_until(
        lambda: send_packets(1) or engine.get_reason("xdp_dispatcher") is Reason.REPLACED
    )
    engine.wait_until(
        lambda: all(
            row.attached_to for row in engine.get_rows() if row.identity.type in ("xdp", "ext")
        )
    )
    engine.wait_until(lambda: engine.get_row("xdpfilt_alw_eth").owner.startswith("/sys/fs/bpf/xdp"))
    dispatcher, component = send_and_get_rows("xdp_dispatcher", "xdpfilt_alw_eth")
    assert (dispatcher.method, dispatcher.attached_to) == (Method.KERNEL, "xdp:far")
    assert (component.method, component.identity.type) == (Method.PROBE, "ext")
    assert component.attached_to == "xdp:far,program:xdp_dispatcher"

    # For a second one it builds a new dispatcher, and moves the probed program over to it.
    run_while_watching(engine, f"xdp-loader load -n xdp_guard far {PROGRAMS}/targets.bpf.o")
    engine.wait_until(lambda: send_packets(1) or len(engine.probes) == 3)
    rows = send_and_get_rows("xdp_dispatcher", "xdpfilt_alw_eth", "xdp_guard")
    assert {row.method for row in rows} == {Method.PROBE}

    run_while_watching(engine, "xdp-filter unload far && xdp-loader unload --all far")
    assert (
        engine.wait_until(lambda: not engine.probes and not engine.get_row("xdp_dispatcher").loaded)
        < 10
    )
    run_while_watching(engine, "xdp-filter load far && xdp-filter unload far")


@pytest.mark.guests("6.1")
def test_systemds_own_programs_get_their_runs_from_the_kernel(keep):
    engine = keep(Watch("all"))
    code = "for _ in 1 2 3 4 5 6 7; do : < /dev/null; done; exec sleep 300"
    run_shell(f"systemd-run -q -u fenced -p DevicePolicy=closed sh -c '{code}'")

    def find_device_filter():
        rows = (row for row in engine.get_rows() if row.attached_to.endswith("/fenced.service"))
        return next((row for row in rows if row.owner and row.counters.get(RUNS, 0) >= 7), None)

    try:
        engine.wait_until(find_device_filter)
        row = find_device_filter()
    finally:
        run_shell("systemctl stop fenced")
    assert (row.identity.type, row.method) == ("cgroup_device", Method.KERNEL)
    assert (row.owner, row.unprobed) == ("systemd", [Reason.NO_BTF])
    assert row.attached_to == "cgroup:/system.slice/fenced.service"
