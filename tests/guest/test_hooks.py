"""Cost attribution to hooks, owners and cgroups on real kernels."""

import os
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from bpfskel import perf
from bpfskel.skeleton import Skeleton
from bpfstat.collectors.samples import rates
from bpfstat.collectors.samples.hook_symbols import read_symbols
from bpfstat.config.selectors import parse_selectors
from bpfstat.config.settings import UNLIMITED, MeasurementConfig, Rule
from bpfstat.discover import attachments, hooks
from bpfstat.discover.symbols import locate_symbol
from bpfstat.model.costs import INTERRUPTS, Part
from bpfstat.rate_limiter import CpuRateLimiter
from tests.bench import agents
from tests.support import targets
from tests.support.costs import AGENTS, Agent, CostWatch, build_bpftrace_agent
from tests.support.discovery import disable_search_limits
from tests.support.hooks import (
    CGROUPS,
    TRACEFS,
    WORKLOAD,
    attach_netfilter,
    attach_to_cgroup,
    attach_to_tracepoint,
    build_cgroup_prefix,
    create_cgroup,
    enable_auditing,
    run_workload,
)
from tests.support.targets import PROGRAMS, mount_private_bpffs, run_shell

pytestmark = pytest.mark.uncached_kallsyms

OWN_COMM = Path("/proc/self/comm").read_text().strip()


@pytest.fixture(autouse=True)
def _disable_delays(monkeypatch):
    """Emulation makes searches slow, so they get a whole CPU, and changes are checked at once."""
    disable_search_limits(monkeypatch)
    monkeypatch.setattr(attachments, "_CHECK_SECONDS", 0)
    monkeypatch.setattr(CpuRateLimiter, "is_available", lambda _: True)


@pytest.fixture
def engine(keep):
    return keep(CostWatch(budget=UNLIMITED))


@pytest.fixture
def high_rate_settings(monkeypatch):
    """Return settings that take as many samples in 0.1 s as the defaults do in 3 s."""
    monkeypatch.setattr(rates, "_UNLIMITED_RATE", 8000.0)
    return {"budget": UNLIMITED}


def attach_to_hook(hook, stack):
    """Attach a program to `hook`, and return the workload job that triggers it."""
    keep = stack.enter_context

    def load(name):
        return keep(targets.load(f"at_{name}", "hooks"))

    if hook in ("kprobe", "uprobe"):
        skeleton = keep(Skeleton("hooks", PROGRAMS))
        skeleton.keep_only("at_kprobe")
        skeleton.load()
        if hook == "uprobe":
            keep(
                skeleton.attach_uprobe(
                    "at_kprobe", *locate_symbol(str(WORKLOAD), "job_call"), -1, True
                )
            )
            return "call"
        keep(skeleton.attach_kprobe("at_kprobe", "__task_pid_nr_ns", True))
    elif hook == "syscall":
        keep(attach_to_tracepoint(load("tracepoint"), "syscalls/sys_enter_reboot"))
    elif hook == "tracepoint":
        keep(attach_to_tracepoint(load("tracepoint"), "raw_syscalls/sys_enter"))
    elif hook == "raw_tracepoint":
        keep(load("raw_tracepoint").attach("sys_enter"))
    elif hook == "trampoline":
        keep(load("fexit").attach())
    elif hook == "lsm":
        keep(load("lsm").attach())
        return "mprotect"
    elif hook == "cgroup":
        keep(attach_to_cgroup(load("cgroup"), CGROUPS, attach_type=1))
    elif hook == "netfilter":
        keep(attach_netfilter())
    elif hook == "xdp":
        keep(load("xdp").attach_to_device("lo", attach_type=37))
    elif hook == "tc":
        load("tc").pin(pin := keep(mount_private_bpffs()) / "tc")
        run_shell(f"tc qdisc add dev lo clsact && tc filter add dev lo ingress bpf da pinned {pin}")
        stack.callback(run_shell, "tc qdisc del dev lo clsact")
    return "udp" if hook in ("cgroup", "netfilter", "xdp", "tc") else "getppid"


def run_until_sampled(engine, hook, job):
    """Repeat `job` until `hook` is sampled: a network hook is a small part of a packet's path."""
    for _ in range(30):
        if (result := engine.run(job, 150)).costs.hooks.get(hook):
            break
    return result


TRACING_HOOKS = ["syscall", "tracepoint", "raw_tracepoint", "kprobe", "uprobe", "trampoline", "lsm"]


@pytest.mark.guests("5.10", "6.1", "6.12", "newest")
def test_each_hook_is_charged_to_its_owner(engine, guest):
    owner = "job.service" if guest == "6.1" else OWN_COMM
    network = ["cgroup", "xdp", "tc", *["netfilter"] * (guest in ("6.12", "newest"))]
    # Debian's 5.10 does not enable the BPF LSM.
    for hook in [name for name in TRACING_HOOKS + network if (guest, name) != ("5.10", "lsm")]:
        with ExitStack() as stack:
            result = run_until_sampled(engine, hook, attach_to_hook(hook, stack))
        assert result.get_share(hook) > (0.01 if hook in TRACING_HOOKS else 0), hook
        charged = {key: n for key, n in result.costs.owners.items() if n and key[1] is Part.HOOKS}
        assert list(charged) == [(owner, Part.HOOKS)], hook
        assert sum(charged.values()) == pytest.approx(sum(result.costs.hooks.values()))
        if hook in ("xdp", "tc"):
            assert result.costs.cgroups[INTERRUPTS, owner] >= result.costs.hooks[hook] / 2


@pytest.mark.guests("all")
def test_the_kernel_has_the_functions_that_the_table_relies_on(guest):
    functions = [hooks.find_hook_function(symbol.name) for symbol in read_symbols()]
    expected = {site.hook for site, _, _ in hooks.FUNCTIONS}
    assert expected - {site.hook for site, _ in functions} == set()
    assert {hooks.Extent.INTERRUPT, hooks.Extent.FOREIGN} <= {extent for _, extent in functions}
    assert {"slow path", "perf", "sched_switch"} <= {site.point for site, _ in functions}


@pytest.mark.guests("arm64")
def test_the_slow_path_is_charged_on_arm64_and_kprobes_are_reported_as_unseen(engine, keep):
    for hook in ("syscall", "kprobe"):
        attach_to_hook(hook, keep(ExitStack()))
    engine.refresh_labels()
    deadline = time.monotonic() + 0.2
    while time.monotonic() < deadline:
        os.getuid()
    costs = engine.refresh_labels()
    assert costs.hooks["syscall"] > 0.005
    assert "kprobe" not in costs.hooks
    assert costs.unseen == {"kprobe": hooks.ENTIRE_HOOK}


def start_audit(stack):
    stack.enter_context(enable_auditing())


def start_ftrace(stack):
    enable_path = TRACEFS / "events/raw_syscalls/enable"
    enable_path.write_text("1")
    stack.callback(enable_path.write_text, "0")


def start_perf_counter(stack):
    tracepoint_id = int((TRACEFS / "events/raw_syscalls/sys_enter/id").read_text())
    for cpu in os.sched_getaffinity(0):
        stack.enter_context(perf.PerfEvent(2, tracepoint_id, cpu=cpu))


SLOW_PATH_USERS = {
    "seccomp": (None, ["seccomp"], []),
    "audit": (start_audit, [], []),
    "strace": (None, [], ["strace", "-o", "/dev/null", "-e", "trace=none"]),
    "ftrace": (start_ftrace, [], []),
    "perf": (start_perf_counter, [], []),
}


@pytest.mark.guests("icount")
def test_other_users_of_the_slow_path_are_not_charged_to_bpf(keep, load, high_rate_settings):
    engine = keep(CostWatch(**high_rate_settings))
    # This program is on a hook, but on none that these users share.
    keep(attach_to_tracepoint(load("at_tracepoint", "hooks"), "oom/mark_victim"))

    def measure_hook_ns(user=None):
        start, options, prefix = SLOW_PATH_USERS.get(user, (None, [], []))
        with ExitStack() as stack:
            if start:
                start(stack)
            result = engine.run("getppid", 80, *options, prefix=prefix)
        return sum(
            result.costs.hooks.values()
        ) / result.operations * 1e9, result.seconds / result.operations * 1e9

    assert {user: measure_hook_ns(user)[0] for user in SLOW_PATH_USERS} == dict.fromkeys(
        SLOW_PATH_USERS, 0
    )
    attach_to_hook("syscall", keep(ExitStack()))
    baseline_hook_ns, baseline_total_ns = measure_hook_ns()
    assert baseline_hook_ns > 0.1 * baseline_total_ns
    for user in SLOW_PATH_USERS:
        charged, total = measure_hook_ns(user)
        assert charged - baseline_hook_ns < 0.25 * (total - baseline_total_ns), user


# These take a third of their workload's time or more, so a short run has enough samples of them.
# The benchmark has the others.
EXPENSIVE_AGENTS = {
    name: agent for name, agent in AGENTS.items() if agent.job in ("getppid", "call")
} | {
    "bpftrace, kprobe": Agent("kprobe", "getppid", build_bpftrace_agent("kprobe:__x64_sys_getppid"))
}


@pytest.mark.guests("icount")
@pytest.mark.parametrize("name", EXPENSIVE_AGENTS)
def test_programs_and_hooks_explain_a_workloads_slowdown(name, high_rate_settings):
    slowdown, charged = agents.measure_explained_cost(
        EXPENSIVE_AGENTS[name], 600 if "opensnoop" in name else 200, **high_rate_settings
    )
    assert 0.85 < charged / slowdown < 1.15


@pytest.mark.guests("icount")
def test_three_agents_rank_by_the_time_that_their_removal_saves(high_rate_settings):
    saved, charged = agents.rank_agents(100, **high_rate_settings)
    assert sorted(charged, key=charged.get) == sorted(saved, key=saved.get)


@pytest.mark.guests("icount")
def test_two_services_are_charged_for_the_work_that_they_cause(high_rate_settings):
    share = agents.measure_lighter_service_share(50, **high_rate_settings)
    assert share == pytest.approx(25, abs=4)


@pytest.mark.guests("5.10", "6.12")
def test_totals_increase_across_restarts_of_the_agent_and_of_the_service(engine):
    totals = []
    for _ in range(2):
        with ExitStack() as stack:
            attach_to_hook("raw_tracepoint", stack)
            # The cgroup is removed before its samples are read.
            engine.refresh_labels()
            with create_cgroup("web.service") as service:
                run_workload("getppid", 300, prefix=build_cgroup_prefix(service))
            engine.collect()
        costs = engine.refresh_labels()
        parts = [costs.owners[OWN_COMM, part] for part in Part]
        totals.append([costs.cgroups["web.service", OWN_COMM], *parts])
    assert all(0 < first < second for first, second in zip(*totals, strict=True))


def test_own_probes_are_not_charged_to_a_hook(keep, load):
    target = load("at_cgroup", "hooks")
    keep(attach_to_cgroup(target, CGROUPS, attach_type=1))
    keep(load("at_idle_lsm", "hooks").attach())  # This puts an idle program on a trampoline.
    rule = Rule(parse_selectors([f"owner:{OWN_COMM[:3]}*"]))
    measurement = MeasurementConfig((rule,), parse_selectors(["type:lsm"]), catch_new_programs=True)
    engine = keep(CostWatch(measurement, budget=UNLIMITED))
    while not any(row.method == "probe" for row in engine.get_costs().rows):
        engine.wait()
    result = engine.run("udp", 1000)
    assert result.costs.hooks["cgroup"] > 0
    assert result.costs.hooks.keys() == {"cgroup", "lsm"}
    assert result.costs.hooks["lsm"] < 0.002


def test_on_cgroup_v1_cgroup_costs_are_absent_with_a_reason(keep, tmp_path):
    run_shell(f"mount -t cgroup -o perf_event v1 {tmp_path}")
    keep(ExitStack()).callback(run_shell, f"umount {tmp_path}")
    attach_to_hook("raw_tracepoint", keep(ExitStack()))
    with CostWatch(budget=UNLIMITED) as engine:
        costs = engine.run("getppid", 200).costs
    assert costs.hooks["raw_tracepoint"] > 0
    assert not costs.cgroups
    assert "cgroup v1" in costs.cgroups_absent
