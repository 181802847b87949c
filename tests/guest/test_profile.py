"""Profiles from an in-process engine, because a command is slow to start in a guest."""

import json
import os
import random
import time
from contextlib import contextmanager

import pytest

from bpfskel import loaded
from bpfstat.cli.main import main
from bpfstat.cli.profile.document import encode_json
from bpfstat.config.selectors import parse_selectors
from bpfstat.config.settings import UNLIMITED, MeasurementConfig, Rule, Settings
from bpfstat.engine.local import LocalEngine
from tests.harness.environments import CURRENT_GUEST
from tests.support import profiles, targets
from tests.support.chains import TracingChain
from tests.support.hooks import WORKLOAD


@pytest.fixture
def record_profile(keep, guest):
    """Return a function that repeats `work` until `is_complete` accepts the program's profile."""
    engine = keep(
        LocalEngine(Settings(budget=UNLIMITED, sample_rate=9999 if guest == "arm64" else 1999))
    )

    def record(program, work, is_complete):
        rule = Rule(parse_selectors([str(program.id)]))
        handle = engine.add(MeasurementConfig((rule,), labels=False, profile_stacks=10_000))
        engine.find_labels()
        while True:
            deadline = time.monotonic() + 0.2
            while time.monotonic() < deadline:
                work()
            engine.collect()
            partial = engine.take_snapshot(handle).profile
            assert not partial.gap
            document = json.loads(encode_json(partial))
            [profile] = [item for item in document["programs"] if item["id"] == program.id]
            if is_complete(profile):
                engine.remove(handle)
                return profile

    return record


def _spin_randomly():
    """Randomize the phase between the sampling timer and the program's next run.

    arm64 counts instructions, so it has no other jitter. If the sampling period is near a multiple
    of the run time, all samples between two such delays hit the same line.
    """
    sum(range(random.getrandbits(9 if CURRENT_GUEST == "arm64" else 6)))


def _choose_run_count():
    """Return the size of an XDP batch. The runs in a batch have no delays between them."""
    return 1 if CURRENT_GUEST == "arm64" else random.randrange(1000, 3000)


@contextmanager
def _load_with_workload(kind, name):
    """Yield a program, and a function that runs it with jitter to avoid aliasing with timers."""
    if kind == "xdp":
        with targets.load(f"xdp_{name}", "profiled") as program:
            yield program, lambda: (program.run(_choose_run_count()), _spin_randomly())
    else:
        with profiles.load_behind_tail_call(f"traced_{name}", busy=False) as program:
            yield program, lambda: (os.getppid(), _spin_randomly())


@pytest.mark.guests("6.12", "arm64")
@pytest.mark.parametrize("kind", ["xdp", "traced"])
@pytest.mark.slow
def test_line_and_map_shares_are_within_three_percentage_points(kind, record_profile):
    with _load_with_workload(kind, "lines") as workload:
        profile = record_profile(*workload, lambda profile: profile["samples"] > 10_000)
    shares = [profiles.get_line_share(profile, marker) for marker in ("ten", "thirty", "sixty")]
    print(shares, profile["ns-per-run"], profile["notes"])
    with _load_with_workload(kind, "maps") as workload:
        maps = profiles.get_map_shares(
            record_profile(*workload, lambda profile: profile["samples"] > 10_000)
        )
    print(maps)
    assert shares == pytest.approx([10, 30, 60], abs=3)
    assert profile["runs-of"] == ("traced_entry" if kind == "traced" else None)
    assert maps == pytest.approx({"a_busy_map_with_a_long_name": 80, "quiet": 20}, abs=3)


def test_code_with_interrupts_off_is_reported_as_under_sampled(keep, record_profile):
    chain = keep(TracingChain("sched_switch"))
    profile = record_profile(
        chain.entry, lambda: time.sleep(1e-5), lambda profile: profile["notes"]
    )
    assert profile["ns-per-run"] is None
    assert "while interrupts are off" in profile["notes"][0]


@pytest.mark.guests("6.1")
def test_each_program_of_a_chain_has_the_cost_of_the_entrys_hooks(keep, tmp_path):
    chain, path = keep(TracingChain("raw_tp")), tmp_path / "profile.json"
    assert (
        main(f"profile -b {chain.entry.id} -F 999 -o {path} -- {WORKLOAD} getppid 3000".split())
        == 0
    )
    document = json.loads(path.read_text())
    hooks = {item["id"]: item["hooks"] for item in document["programs"]}
    print(document["seconds"], hooks)
    assert hooks[chain.entry.id] == hooks[chain.light.id] == hooks[chain.heavy.id]
    assert [item["name"] for item in hooks[chain.entry.id]] == ["raw_tracepoint", "syscall"]
    for hook in hooks[chain.entry.id]:
        assert hook["shared-by"] == 1
        assert 0 < hook["sampled-seconds"] < document["seconds"]


def test_hidden_addresses_are_an_error_with_a_remedy(load, capsys):
    load("xdp_lines", "profiled")
    targets.run_shell("echo 2 > /proc/sys/kernel/kptr_restrict")
    try:
        assert main(["profile", "--timeout", "10"]) == 1
    finally:
        targets.run_shell("echo 0 > /proc/sys/kernel/kptr_restrict")
    assert "kernel.kptr_restrict" in capsys.readouterr().err


def test_an_extension_has_its_own_lines_per_run_of_its_dispatcher(keep, record_profile):
    xdp_filter = f"LIBXDP_BPFFS={keep(targets.mount_private_bpffs())} xdp-filter"
    targets.run_shell("ip link add near type veth peer name far")
    try:
        targets.run_shell(f"{xdp_filter} load -f ethernet far")
        listed = json.loads(targets.run_shell("bpftool -j prog"))
        dispatcher, extension = (
            keep(
                targets.Target(
                    os.dup(keep(loaded.open_by_id(loaded.ObjectKind.PROGRAM, item["id"])).fd)
                )
            )
            for kind in ("xdp", "ext")
            for item in listed
            if item["type"] == kind
        )
        profile = record_profile(
            extension, lambda: dispatcher.run(20_000), lambda profile: profile["samples"] > 200
        )
    finally:
        targets.run_shell(f"{xdp_filter} unload far; ip link del near")
    print(profile)
    assert (profile["name"], profile["runs-of"]) == ("xdpfilt_alw_eth", "xdp_dispatcher")
    assert [item["name"] for item in profile["maps"]] == ["filter_ethernet"]
    assert profile["lines"][0]["name"].startswith("xdpfilt_prog.h:")
