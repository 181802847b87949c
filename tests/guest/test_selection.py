"""Selectors follow programs, and a failure affects only one program."""

import os

import pytest

from bpfskel import loaded
from bpfstat.model.counters import RUNS, Method
from bpfstat.model.reasons import Reason
from tests.support.targets import load_without_btf

LONG_NAME = "a_name_that_is_too_long_for_the_kernel"


def test_every_kind_of_selector(load, watch):
    named, other, xdp = load(LONG_NAME), load("work_1000"), load("xdp_guard")
    engine = watch()
    for selector, expected in [
        (str(other.id), [other]),
        (LONG_NAME, [named]),
        ("*_for_the_kernel,work_*", [named, other]),
        (f"tag:{loaded.get_program_info(other.fd).tag}", [other]),
        ("type:xdp", [xdp]),
        ("all", [named, other, xdp]),
    ]:
        engine.configure(selector)
        engine.wait_until_probed(*expected)
        assert set(engine.probes) == {target.id for target in expected}, selector


def test_a_pin_is_followed_to_its_next_program(load, watch):
    old, new, pin = load("work_0"), load("work_0"), "/sys/fs/bpf/followed"
    engine = watch(f"pinned:{pin}")
    for target in (old, new):
        target.pin(pin)
        try:
            engine.wait_until(lambda: set(engine.probes) == {target.id})  # noqa: B023
        finally:
            os.unlink(pin)


def test_identical_and_unnamed_programs_get_separate_rows(load, watch, keep):
    engine = watch("all")
    targets = [load(LONG_NAME), load(LONG_NAME), keep(load_without_btf()), keep(load_without_btf())]
    for index, target in enumerate(targets):
        target.run(index + 1)
    engine.wait_until_probed(*targets[:2])
    for index, target in enumerate(targets):
        target.run(10 * (index + 1))
    rows = [engine.get_row(target) for target in targets]
    assert [row.counters[RUNS] for row in rows] == [11, 22, 33, 44]
    assert [row.identity.name[:8] for row in rows] == [LONG_NAME[:8]] * 2 + ["unnamed_"] * 2
    assert rows[0].identity.name == LONG_NAME
    assert [row.unprobed for row in rows] == [[], [], [Reason.NO_BTF], [Reason.NO_BTF]]


def test_counters_continue_across_probe_attach_and_detach(load, watch):
    target, engine, runs = load("work_1000"), watch(), 0
    for selected in ([], [target], [], [target]):
        engine.configure(*selected, events="faults")
        target.run(100)
        runs += 100
        row = engine.get_row(target)
        assert (row.counters[RUNS], row.method is Method.PROBE) == (runs, bool(selected))


@pytest.mark.guests("5.10", "6.12")
def test_an_already_replaced_function_blocks_only_its_own_probe(load, watch, keep):
    replaced, other = load("work_0"), load("work_1000")
    extension = load("extension", "tracers", replaces=(replaced, "work_0"))
    keep(extension.attach())
    engine = watch("all")
    engine.wait_until_probed(other, extension)
    replaced.run(5)
    other.run(6)
    assert engine.get_row(replaced).unprobed == [Reason.REPLACED]
    assert [engine.get_run_count(target) for target in (replaced, extension, other)] == [5, 5, 6]


def test_a_main_function_cannot_be_replaced_until_its_probe_detaches(load, watch):
    target = load("work_0")
    engine = watch(target)
    engine.wait_until_probed(target)
    with pytest.raises(OSError, match="busy"):
        load("extension", "tracers", replaces=(target, "work_0")).attach()
    engine.configure()
    load("extension", "tracers", replaces=(target, "work_0")).attach().close()
