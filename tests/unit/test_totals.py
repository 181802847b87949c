import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    RUNS,
    TIME,
    CounterKey,
    CounterKind,
    Method,
)
from bpfstat.model.program import Program
from bpfstat.model.snapshot import ProgramStatus, Sources
from bpfstat.pipeline.totals import NAME_RETENTION, CounterStore

CYCLES = CounterKey(CounterKind.EVENTS, "cycles")


def make_program(program_id, name="p", program_type="xdp"):
    return Program(program_id, name, program_type)


def make_status(program_id):
    return ProgramStatus(make_program(program_id), Sources(Method.KERNEL, None))


def make_store(cap, by_name=False, retention=0):
    return CounterStore(by_name, cap, retention)


def get_totals(store, method=Method.PROBE, events=(TIME, "cycles")):
    rows = store.build_rows(
        lambda program_id: ProgramStatus(
            make_program(program_id), Sources(method, method), True, events=events
        )
    )
    return {row.identity.name: dict(row.counters) for row in rows}


def test_totals_by_name_accumulate_across_reloads_and_expire():
    store = make_store(cap=10, by_name=True)
    for program_id in range(3):
        store.add_program(make_program(program_id))
        store.add_deltas(program_id, {RUNS: 5})
        store.retire_program(make_status(program_id), now=program_id)
        store.evict_expired_rows(now=program_id + 1)
    assert get_totals(store) == {"p": {RUNS: 15, RUN_SECONDS: 0}}
    store.evict_expired_rows(now=2 + NAME_RETENTION)
    assert get_totals(store) == {}


def test_programs_over_the_cap_are_summed_and_the_most_expensive_is_promoted():
    store = make_store(cap=1)
    for program_id, name in enumerate(["first", "cheap", "expensive"]):
        store.add_program(make_program(program_id, name))
        store.add_deltas(program_id, {CPU_SECONDS: program_id})
    assert get_totals(store, Method.SAMPLE) == {
        "first": {CPU_SECONDS: 0},
        "(other)": {CPU_SECONDS: 3},
    }
    assert store.programs_over_cap == 2
    store.retire_program(make_status(0), now=0)
    store.evict_expired_rows(now=0)
    assert get_totals(store, Method.SAMPLE) == {"expensive": {}, "(other)": {CPU_SECONDS: 3}}


@given(st.lists(st.tuples(st.integers(0, 7), st.booleans())), st.booleans())
def test_the_cap_is_enforced_and_no_series_decreases(steps, by_name):
    store, loaded_ids, previous_runs = make_store(3, by_name), {}, {}
    for step, (slot, unload) in enumerate(steps):
        if slot not in loaded_ids:
            loaded_ids[slot] = step
            store.add_program(make_program(step, f"p{slot % 5}"))
        store.add_deltas(loaded_ids[slot], {RUNS: 1})
        if unload:
            store.retire_program(make_status(loaded_ids.pop(slot)), now=step)
        store.evict_expired_rows(now=step)
        rows = store.build_rows(
            lambda program_id: ProgramStatus(make_program(program_id), Sources(Method.KERNEL, None))
        )
        current_runs = {row.identity: row.counters.get(RUNS, 0) for row in rows}
        assert len(rows) <= 4
        assert sum(len(row.loaded) for row in rows) == len(loaded_ids)
        assert all(
            current_runs[identity] >= previous_runs[identity]
            for identity in current_runs.keys() & previous_runs.keys()
        )
        previous_runs = current_runs


def test_a_counter_is_absent_while_unmeasured_and_then_resumes():
    store = make_store(cap=1)
    store.add_program(make_program(1))
    store.add_deltas(1, {RUNS: 2, CYCLES: 9})
    assert get_totals(store, Method.KERNEL) == {"p": {RUNS: 2, RUN_SECONDS: 0, CPU_SECONDS: 0}}
    assert get_totals(store, None) == {"p": {}}
    assert get_totals(store, Method.PROBE) == {"p": {RUNS: 2, CYCLES: 9}}


def make_probed_store(runs, timed, counted):
    store = make_store(cap=1)
    store.add_program(make_program(1))
    event_runs = {
        CounterKey(CounterKind.EVENT_RUNS, TIME): timed,
        CounterKey(CounterKind.EVENT_RUNS, "cycles"): counted,
    }
    amounts = {RUN_SECONDS: timed, CPU_SECONDS: timed, CYCLES: counted}
    store.add_deltas(
        1, {RUNS: runs, CounterKey(CounterKind.ENDED_RUNS): runs, **event_runs, **amounts}
    )
    return store


@pytest.mark.parametrize(
    ("runs", "timed", "counted", "expected_keys"),
    [
        (0, 0, 0, {RUN_SECONDS, CPU_SECONDS, CYCLES}),  # idle, so 0 is exact
        (5, 5, 0, {RUN_SECONDS, CPU_SECONDS}),  # never scheduled on the PMU
        (5, 0, 0, set()),  # every run was preempted
    ],
)
def test_a_counter_without_measured_runs_is_absent(runs, timed, counted, expected_keys):
    store = make_probed_store(runs, timed, counted)
    assert get_totals(store)["p"].keys() & {RUN_SECONDS, CPU_SECONDS, CYCLES} == expected_keys
    assert not store.build_rows(lambda _: ProgramStatus(make_program(1), Sources(None, None)))[
        0
    ].below_resolution


def test_an_event_that_a_reload_removed_is_absent():
    assert "cycles" not in {
        key.detail for key in get_totals(make_probed_store(5, 5, 5), events=[TIME])["p"]
    }


def test_an_exempt_program_is_removed_from_the_overflow_row():
    store = make_store(cap=0)
    store.add_program(make_program(1))
    store.add_program(make_program(1), exempt=True)
    assert (set(get_totals(store)), store.programs_over_cap) == ({"p", "(other)"}, 0)


def test_an_expensive_program_displaces_an_idle_one():
    store = make_store(cap=20)
    for program_id in range(1, 32):
        store.add_program(make_program(program_id, f"p{program_id}"))
    store.add_deltas(31, {CPU_SECONDS: 0.1})
    store.evict_expired_rows(now=0)
    totals = get_totals(store, Method.SAMPLE)
    assert (len(totals), totals["(other)"], store.programs_over_cap) == (21, {CPU_SECONDS: 0.1}, 11)
    assert "p31" in totals


def test_a_lower_cap_evicts_the_cheapest_rows_and_later_programs_still_get_one():
    store = make_store(cap=10, retention=120)
    for program_id in range(1, 11):
        store.add_program(make_program(program_id, f"p{program_id}"))
        store.add_deltas(program_id, {CPU_SECONDS: program_id})
    store.set_cap(3)
    assert get_totals(store).keys() == {"p8", "p9", "p10", "(other)"}
    for program_id in range(1, 10):
        store.retire_program(make_status(program_id), now=0)
    store.add_program(make_program(11, "expensive"))
    store.add_deltas(11, {CPU_SECONDS: 100})
    store.evict_expired_rows(now=5)
    assert get_totals(store).keys() == {"p9", "p10", "expensive", "(other)"}


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 50), st.integers(1, 6))), st.booleans())
def test_the_cap_is_enforced_while_it_changes(steps, by_name):
    store, loaded_ids = make_store(6, by_name, retention=120), {}
    for step, (slot, cost, cap) in enumerate(steps):
        if slot in loaded_ids:
            store.retire_program(make_status(loaded_ids.pop(slot)), now=3 * step)
        else:
            loaded_ids[slot] = step
            store.add_program(make_program(step, f"p{slot % 7}"))
            store.add_deltas(step, {CPU_SECONDS: cost})
        store.evict_expired_rows(now=3 * step)
        if cap != store.cap:
            store.set_cap(cap)
        rows = store.build_rows(make_status)
        assert sum(row.identity.name != "(other)" for row in rows) <= cap
        assert sum(len(row.loaded) for row in rows) == len(loaded_ids)


def test_alternating_programs_do_not_swap_rows_repeatedly():
    store, row_names = make_store(cap=1), []
    store.add_program(make_program(1, "a"))
    store.add_program(make_program(2, "b"))
    for second in range(3600):
        store.add_deltas(1 + second // 30 % 2, {CPU_SECONDS: 0.5})
        store.evict_expired_rows(now=second)
        row_names.append(min(get_totals(store).keys() - {"(other)"}))
    assert sum(before != after for before, after in itertools.pairwise(row_names)) <= 1


def test_an_unloaded_program_with_runs_keeps_its_row_for_the_retention_period():
    store = make_store(cap=9, retention=120)
    for program_id, name in (1, "idle"), (2, "busy"):
        store.add_program(make_program(program_id, name))
        store.add_deltas(program_id, {RUNS: program_id - 1})
        store.retire_program(make_status(program_id), now=0)
    store.evict_expired_rows(now=119)
    assert get_totals(store) == {"busy": {RUNS: 1, RUN_SECONDS: 0}}
    assert [(len(row.members), row.loaded) for row in store.build_rows(make_status)] == [(1, [])]
    store.evict_expired_rows(now=120)
    assert get_totals(store) == {}
