"""Runs in a pod, as the agent or service that its argument names."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

from bpfskel.native import check_result, get_libbpf
from tests.support.chains import TracingChain
from tests.support.targets import Chain, load_without_btf

PINS = Path("/sys/fs/bpf/cilium")
IDLE_PROGRAMS = 160
_TCX_INGRESS = 46


def start_network():
    """Pin a link and a program array, and close everything, as Cilium does."""
    with Chain() as chain, chain.entry.attach_to_device("eth0", _TCX_INGRESS) as link:
        for bpf_object, pin in (
            (link, PINS / "devices/eth0/links/cil_from_netdev"),
            (chain.stages, PINS.with_name("tc") / "globals/cilium_calls"),
        ):
            pin.parent.mkdir(parents=True)
            check_result(get_libbpf().bpf_obj_pin(bpf_object.fd, os.fsencode(pin)))


def start_security():
    """Hold a chain of tail calls behind system calls, and do some work outside the kernel."""
    _repeat_in_thread(lambda: sum(range(1000)))
    return TracingChain("raw_tp")


def start_crowded():
    """Hold as many names as Falco does, of which only the last few are expensive."""
    idle = [load_without_btf(f"idle_{index}") for index in range(IDLE_PROGRAMS)]
    return idle, TracingChain("tp_btf")


def start_web():
    """Make the system call that the agents trace."""
    _repeat_in_thread(lambda: [os.getppid() for _ in range(500)])


def _repeat_in_thread(work):
    def run_forever():
        while True:
            work()
            time.sleep(0.1)

    threading.Thread(target=run_forever, daemon=True).start()


if __name__ == "__main__":
    held = globals()[f"start_{sys.argv[1]}"]()
    print("started", flush=True)
    signal.pause()
