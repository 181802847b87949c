"""Measures the overhead on a workload, with an engine and independently."""

import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from bpfskel import loaded
from bpfstat.config.settings import MeasurementConfig, Settings
from bpfstat.engine.local import LocalEngine
from bpfstat.model.costs import Costs, Part
from bpfstat.model.counters import Method

from .daemon import wait_until
from .hooks import WORKLOAD, run_workload


class Agent(NamedTuple):
    kind: str
    job: str
    command: list[str]

    @property
    def owner(self):
        return self.command[0]


def build_bpftrace_agent(probe):
    return ["bpftrace", "-e", f"{probe} {{ @[pid] = count(); }}"]


AGENTS = {
    "opensnoop, getppid": Agent("syscall tracepoints", "getppid", ["opensnoop", "-x"]),
    "opensnoop, open": Agent("syscall tracepoints", "open", ["opensnoop", "-x"]),
    "syscount": Agent("raw_syscalls", "getppid", ["syscount", "-L"]),
    "vfsstat": Agent("fentry", "read", ["vfsstat", "3600"]),
    "funclatency": Agent("kprobes", "getppid", ["funclatency", "__x64_sys_getppid"]),
    "funclatency, user": Agent("uprobes", "call", ["funclatency", f"{WORKLOAD}:job_call"]),
    "bpftrace, kprobe": Agent("kprobe", "open", build_bpftrace_agent("kprobe:do_sys_openat2")),
    "bpftrace, uprobe": Agent(
        "uprobe", "call", build_bpftrace_agent(f"uprobe:{WORKLOAD}:job_call")
    ),
}


class AttributedCosts(NamedTuple):
    """The CPU seconds that bpfstat attributed while a workload ran."""

    costs: Costs
    operations: int
    seconds: float

    def get_owner_seconds(self, owner):
        return sum(self.costs.owners.get((owner, part), 0) for part in (Part.PROGRAMS, Part.HOOKS))

    def get_share(self, hook):
        return self.costs.hooks.get(hook, 0) / self.seconds


class CostWatch(LocalEngine):
    def __init__(self, measurement=None, **settings):
        super().__init__(Settings(**settings))
        self.handle = self.add(measurement or MeasurementConfig())

    def get_costs(self):
        self.collect()
        return self.take_snapshot(self.handle)

    def refresh_labels(self):
        """Discover the programs attached since the last call, and return the cost totals."""
        self.collect()
        self.find_labels()  # This may only finish a search that had begun earlier.
        self.find_labels()
        return self.get_costs().costs

    def run(self, job, milliseconds, *options, prefix=()):
        before = self.refresh_labels()
        command = [*prefix, WORKLOAD, job, str(milliseconds), *options]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            while not self.wait(wake_on=[child.stdout.fileno()]):
                pass
            operations, ns = map(int, child.stdout.read().split())
        after = self.get_costs().costs
        assert not (reason := self.take_snapshot(self.handle).unavailable.get(Method.SAMPLE)), (
            reason
        )
        deltas = {
            name: {key: total - getattr(before, name).get(key, 0) for key, total in totals.items()}
            for name in ("hooks", "owners", "cgroups")
            for totals in [getattr(after, name)]
        }
        return AttributedCosts(after._replace(**deltas), operations, ns / 1e9)


def measure_seconds_per_operation(job):
    """The guest's clock counts instructions, so the minimum of two short runs is sufficient."""
    return min(
        seconds / operations for operations, seconds in (run_workload(job, 10) for _ in range(2))
    )


@contextmanager
def run_agent(agent):
    """Start `agent`, and wait until it has attached its programs and is blocked."""
    before = set(loaded.iter_ids(loaded.ObjectKind.PROGRAM))
    with subprocess.Popen(agent.command, stdout=subprocess.DEVNULL) as child:

        def is_ready():
            assert child.poll() is None, f"{agent.command} has exited"
            with open(f"/proc/{child.pid}/wchan") as file:
                wait_channel = file.read()
            new_ids = set(loaded.iter_ids(loaded.ObjectKind.PROGRAM)) - before
            return new_ids and any(name in wait_channel for name in ("nanosleep", "poll"))

        try:
            wait_until(is_ready, seconds=150)
            yield child
        finally:
            child.kill()
