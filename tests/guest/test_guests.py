"""Each guest has the configuration that the other tests assume."""

import os
import platform
import subprocess
import time
from pathlib import Path

import pytest

from bpfskel import loaded
from tests.harness.guests import GUESTS
from tests.support.chains import KINDS, TracingChain

pytestmark = pytest.mark.guests(*GUESTS)
CPUS = Path("/sys/devices/system/cpu")
CLOCKSOURCE = Path("/sys/devices/system/clocksource/clocksource0/current_clocksource")


def test_kernel_cpus_and_init(guest):
    expected = GUESTS[guest]
    assert platform.machine() == {"amd64": "x86_64", "arm64": "aarch64"}[expected.arch]
    assert expected.kernel == "newest" or platform.release().startswith(expected.kernel)
    assert (CPUS / "possible").read_text() == f"0-{expected.cpus - 1}\n"
    assert (CPUS / "online").read_text() == f"0-{expected.cpus - expected.offline - 1}\n"
    assert (CPUS / "isolated").read_text().strip() == (expected.isolcpus or "")
    assert os.path.exists("/run/systemd/system") == expected.systemd
    assert (CLOCKSOURCE.read_text() == "jiffies\n") == expected.jiffies


def test_network_modules_are_loaded():
    script = """
        ip link add left type veth peer name right
        ip link add dummy0 type dummy
        ip tuntap add tun0 mode tun
        tc qdisc add dev left clsact
        tc filter add dev left ingress bpf bytecode '1,6 0 0 0'
        for link in left dummy0 tun0; do ip link del $link; done
    """
    assert subprocess.run(["sh", "-ec", script]).returncode == 0


@pytest.mark.guests("icount")
@pytest.mark.parametrize("kind", KINDS)
def test_a_tracing_chain_runs_both_callees(kind):
    with TracingChain(kind) as chain, loaded.enable_statistics():
        before = chain.entry.get_run_counts()
        for _ in range(1000):
            time.sleep(0.0001) if kind == "sched_switch" else os.getppid()
        after = chain.entry.get_run_counts()
    ns, runs = after[0] - before[0], after[1] - before[1]
    assert ns / runs == pytest.approx(8000, rel=0.1)
