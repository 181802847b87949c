"""Cost totals by hook, owner and cgroup: arithmetic and naming."""

import json
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.cli.top.columns import Glyphs
from bpfstat.cli.top.report import Frame, format_json, format_text
from bpfstat.cli.top.screen import Screen
from bpfstat.cli.top.view import View
from bpfstat.collectors.samples.hook_symbols import HookSymbols
from bpfstat.collectors.samples.side_band import KernelCode, SideBand
from bpfstat.discover import cgroup_index, workloads
from bpfstat.discover.hooks import HookSite
from bpfstat.ipc import wire
from bpfstat.model.costs import CostRates, Costs, Part
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Snapshot, Sources
from bpfstat.pipeline.classify import SampleClassifier
from bpfstat.pipeline.cost_totals import CappedCounters
from bpfstat.render.landing import render_landing_page

UID, CONTAINER = "0b6e1c52-7d1f-4f0a-9c3e-5a1d2e3f4a5b", "ab" * 32
SLICE = f"/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{UID.replace('-', '_')}"


@pytest.mark.parametrize(
    ("path", "cgroup", "is_owner"),
    [
        ("/", "/", False),
        ("/batch/7", "/batch/7", False),
        ("/init.scope", "init.scope", False),
        ("/system.slice/web.service", "web.service", True),
        ("/system.slice/system-getty.slice/getty@tty1.service/a/b", "getty@tty1.service", True),
        ("/user.slice/user-1000.slice/session-3.scope", "user-1000.slice", False),
        ("/user.slice/user-0.slice/user@0.service/app.slice/term.scope", "user-0.slice", False),
        (f"/system.slice/docker-{CONTAINER}.scope", "container:abababababab", True),
        (f"/docker/{CONTAINER}", "container:abababababab", True),
        ("/lxc.payload.db/system.slice/cron.service", "container:db", True),
        (f"{SLICE}.slice/cri-containerd-{CONTAINER}.scope", "pod:shop/web-0", True),
        (f"/../../pod{UID}/{CONTAINER}", "pod:shop/web-0", True),
        (f"/kubepods/pod{'c' * 32}/{CONTAINER}", "pod:kube-system/etcd", True),
        (f"/kubepods/pod{'d' * 32}", f"pod:{'d' * 32}", True),
    ],
)
def test_cgroups_are_named_after_their_workload(path, cgroup, is_owner, tmp_path, monkeypatch):
    for name in (f"shop_web-0_{UID}", f"kube-system_etcd_{'c' * 32}", "stray"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(workloads, "POD_LOGS", tmp_path)
    assert workloads.get_cgroup_name(path) == cgroup
    assert workloads.get_workload_name(path) == (cgroup if is_owner else "")


@given(st.lists(st.dictionaries(st.integers(0, 9), st.floats(0, 100)), max_size=20))
def test_capped_counters_count_each_cost_once_and_never_decrease(cost_batches):
    counters = CappedCounters(3, lambda _: "other")
    for now, costs in enumerate(cost_batches):
        previous_totals = dict(counters.totals)
        counters.add(costs, now)
        increases = [total - previous_totals.get(key, 0) for key, total in counters.totals.items()]
        assert min(increases, default=0) >= 0
        assert sum(increases) == pytest.approx(sum(costs.values()), abs=1e-9)
        assert len(counters.totals) <= 4


def test_a_new_expensive_key_gets_a_series_and_idle_series_expire():
    counters = CappedCounters(2, lambda _: "other")
    counters.add({"a": 5, "b": 1, "c": 0.5}, 0)
    assert counters.totals == {"a": 5, "b": 1, "other": 0.5}
    counters.add({"c": 3}, 1)
    assert counters.totals == {"a": 5, "c": 3, "other": 0.5}
    counters.add({"a": 1}, 3000)
    counters.add({}, 4000)
    assert counters.totals == {"a": 6}


def test_short_lived_cgroups_do_not_leak_memory(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroup_index, "find_host_hierarchy", lambda: tmp_path)
    index, counters = cgroup_index.CgroupIndex(), CappedCounters(100, lambda _: "other")
    tracemalloc.start()
    try:
        for first_id in range(10**9, 10**9 + 5000, 50):
            paths = {
                cgroup_id: f"/system.slice/job-{cgroup_id}.scope"
                for cgroup_id in range(first_id, first_id + 50)
            }
            index.register_cgroups(paths)
            names = index.get_names(paths)
            assert names[first_id] == f"job-{first_id}.scope"
            counters.add(dict.fromkeys(names.values(), 0.01), first_id - 10**9)
            assert len(counters.totals) <= 101
        del paths, names
        counters.add({}, 10**5)
        retained_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert retained_bytes < 100_000  # Retaining every path and name would take 10 times more.


TRAMPOLINE_KEY = 1 << 32 | 1 << 31 | 77
TRAMPOLINE = f"bpf_trampoline_{TRAMPOLINE_KEY}"
SYMBOLS = f"""syscall_trace_enter.constprop.0 __seccomp_filter __audit_syscall_entry {TRAMPOLINE}
    __bpf_prog_enter_recur handle_softirqs kprobe_ftrace_handler ftrace_trampoline other""".split()


def classify_stacks(*stacks):
    """Each stack is space-separated function names, innermost first."""
    starts = {name.partition(".")[0]: 2**63 + 256 * i for i, name in enumerate(SYMBOLS)}
    code = [
        KernelCode(n, start, start + 99) for n, start in zip(SYMBOLS, starts.values(), strict=True)
    ]
    table = HookSymbols().update_table(SideBand({}, code, True), may_read_kallsyms=False)
    addresses = np.array(
        [starts[name] + 8 for stack in stacks for name in stack.split()], np.uint64
    )
    ends = np.cumsum([len(stack.split()) for stack in stacks])
    sites, interrupts = SampleClassifier().classify_stacks(
        table, addresses, np.array([0, *ends[:-1]]), ends
    )
    return [(table.sites[s], i < e) for s, i, e in zip(sites, interrupts, ends, strict=True)]


def test_the_innermost_known_function_determines_the_hook():
    unattributed, slow_path = (HookSite(""), False), (HookSite("syscall", "slow path"), False)
    expected = {
        "other syscall_trace_enter other": slow_path,
        "other __seccomp_filter syscall_trace_enter": unattributed,
        "__audit_syscall_entry syscall_trace_enter": unattributed,
        "other handle_softirqs syscall_trace_enter": (HookSite(""), True),
        f"other {TRAMPOLINE}": unattributed,
        f"{TRAMPOLINE} handle_softirqs": (HookSite("trampoline", str(TRAMPOLINE_KEY)), True),
        f"other __bpf_prog_enter_recur {TRAMPOLINE}": (
            HookSite("trampoline", str(TRAMPOLINE_KEY)),
            False,
        ),
        "ftrace_trampoline other": unattributed,
    }
    assert dict(zip(expected, classify_stacks(*expected), strict=True)) == expected


def test_an_ftrace_trampoline_counts_once_it_has_called_a_kprobe():
    results = classify_stacks(
        "ftrace_trampoline other", "kprobe_ftrace_handler ftrace_trampoline other"
    )
    assert results == [(HookSite("kprobe"), False)] * 2


PROGRAM = Program(1, "p", "xdp")
SNAPSHOT = Snapshot(
    taken_at=2,
    rows=(Row(Identity(1, "p", "xdp"), (ProgramStatus(PROGRAM, Sources(None, None)),), {}),),
    costs=Costs(
        hooks={"syscall": 0.5, "tc": 0.0},
        owners={("a", Part.HOOKS): 0.1, ("b", Part.HOOKS): 0.4, ("b", Part.PROCESS): 0.02},
        cgroups={("web.service", "a"): 0.1, ("web.service", "b"): 0.4, ("idle.service", "b"): 0},
        unseen={"uprobe": "a part of each trap"},
    ),
)
FRAME = Frame("host", 0, SNAPSHOT, [], totals=CostRates.from_totals(Costs(), SNAPSHOT.costs, 2))


def test_top_adds_hooks_to_its_total_and_ranks_owners_and_cgroups():
    headline, *lines = format_text(FRAME, View(by="owner")).splitlines()
    assert "BPF: ~25.0% of one CPU" in headline
    assert lines == [
        "Of that, in hooks: syscall ~25.0%",
        "  CPU%  PROGRAMS  HOOKS  PROCESS  OWNER",
        " ~21.0         -  ~20.0     1.00  b",
        " ~5.00         -  ~5.00        -  a",
        "! hook time that samples cannot see: uprobe (a part of each trap)",
    ]
    report = json.loads(format_json(FRAME, View(by="cgroup")))
    assert report["hooks"] == {"syscall": 25, "tc": None}
    assert [(entry["cgroup"], entry["owners"]) for entry in report["cgroups"]] == [
        ("web.service", {"a": 5, "b": 20})
    ]


def test_a_key_changes_the_grouping():
    screen = Screen(View(), FRAME, Glyphs())
    for expected in ("PROCESS", "web.service  b ~20.0%, a ~5.00%", "RUNS/S"):
        screen.handle_key("g")
        assert expected in "".join(text for line in screen.build_lines(80, 24) for text, _ in line)


def test_the_landing_page_and_the_wire_format_include_the_totals():
    assert b"BPF takes ~25.0% of one CPU" in render_landing_page(Snapshot(), SNAPSHOT, "/metrics")
    assert wire.SNAPSHOTS.decode(wire.SNAPSHOTS.encode(SNAPSHOT)).costs == SNAPSHOT.costs
