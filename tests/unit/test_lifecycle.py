"""Probe attachment and detachment, and collector restarts, with an injected clock."""

import errno
import itertools
from types import SimpleNamespace

import pytest

from bpfstat.collectors.base import Collector, CollectorStatus, UnavailableError
from bpfstat.collectors.probes.lifecycle import ProbeConditions, ProbeLifecycle
from bpfstat.discover.selection import ProbePolicy
from bpfstat.engine.collector_group import CollectorSupervisor
from bpfstat.model.program import Program
from bpfstat.model.reasons import Reason

IDLE, HIGH_LOAD = ProbeConditions(owned=True, load=0.0), ProbeConditions(owned=True, load=3.0)
ORPHANED, UNKNOWN = ProbeConditions(owned=False, load=0.0), ProbeConditions(owned=True, load=None)


def make_lifecycle(name="p", **policy):
    return ProbeLifecycle(Program(1, name, "xdp", loaded_at=100.0), ProbePolicy((), **policy))


def find_first_time(condition, start):
    return next(now for now in itertools.count(start, 0.5) if condition(now))


def test_attaching_to_a_new_program_is_delayed_unless_attach_immediately_is_set():
    assert find_first_time(lambda now: make_lifecycle().may_attach(IDLE, now), 100) == 102
    assert make_lifecycle(attach_immediately=True).may_attach(IDLE, 100)


def test_attaching_to_the_libxdp_dispatcher_is_delayed_until_it_has_run():
    assert (
        find_first_time(lambda now: make_lifecycle("xdp_dispatcher").may_attach(IDLE, now), 100)
        == 130
    )
    assert make_lifecycle("xdp_dispatcher").may_attach(ProbeConditions(True, 0.001), 102)


def test_a_probe_on_an_ownerless_program_is_detached_after_a_grace_period():
    lifecycle = make_lifecycle()
    timeline = enumerate([ORPHANED, IDLE] * 3)
    assert [lifecycle.must_detach(conditions, now) for now, conditions in timeline] == [0] * 6
    assert find_first_time(lambda now: lifecycle.must_detach(ORPHANED, now), 200) == 201.5
    assert not lifecycle.may_attach(ORPHANED, 300)
    assert lifecycle.reason is Reason.OWNER_GONE


def test_a_high_load_program_is_detached_until_its_load_is_half_the_limit():
    lifecycle = make_lifecycle()
    assert find_first_time(lambda now: lifecycle.must_detach(HIGH_LOAD, now), 200) == 200.5
    assert not lifecycle.may_attach(ProbeConditions(True, 0.6), 300)
    assert lifecycle.reason is Reason.TOO_HOT
    assert lifecycle.may_attach(ProbeConditions(True, 0.4), 400)
    budget_exempt = make_lifecycle(ignore_budget=True)
    assert not any(budget_exempt.must_detach(HIGH_LOAD, now) for now in range(200, 210))


def test_without_a_rate_a_high_load_program_is_retried_with_exponential_backoff():
    lifecycle, now, delays = make_lifecycle(), 200, []
    for _ in range(7):
        detached_at = find_first_time(lambda now: lifecycle.must_detach(HIGH_LOAD, now), now)
        now = find_first_time(lambda now: lifecycle.may_attach(UNKNOWN, now), detached_at)
        lifecycle.record_attach()
        delays.append(now - detached_at)
    assert delays == [30, 60, 120, 240, 480, 600, 600]


@pytest.mark.parametrize(
    ("error_number", "reason", "is_retried"),
    [
        (errno.EMFILE, Reason.NO_RESOURCES, True),
        (errno.EBUSY, Reason.REPLACED, True),
        (errno.EAGAIN, Reason.PENDING, True),
        (errno.EINVAL, Reason.ATTACH_FAILED, False),
    ],
)
def test_only_a_transient_failure_is_retried(error_number, reason, is_retried):
    lifecycle = make_lifecycle()
    lifecycle.record_failure(OSError(error_number, ""), now=200)
    assert (lifecycle.reason, lifecycle.may_attach(IDLE, 230)) == (reason, is_retried)


class FailingCollector(Collector):
    """Reports one second of overhead per reading, and fails while `errors` is not empty."""

    def __init__(self, errors):
        self.errors, self.readings, self.is_closed = errors, 0, False

    def close(self):
        self.is_closed = True

    def apply_plan(self, plan):
        return ()

    def read(self, required):
        if self.errors:
            raise self.errors[0]
        self.readings += 1
        return "reading"

    def get_status(self):
        return CollectorStatus(overhead=self.readings)


@pytest.mark.parametrize(
    ("error", "reason"),
    [
        (OSError(errno.EMFILE, "too many open files"), "no_resources"),
        (PermissionError(errno.EPERM, "no"), "refused"),
        (UnavailableError("throttled"), "throttled"),
        (ZeroDivisionError(), "failed"),
    ],
)
def test_a_failed_collector_is_closed_and_retried_and_its_overhead_never_decreases(error, reason):
    errors, instances, overheads, now = [], [], [], 0

    class RegisteredCollector(FailingCollector):
        name = "x"

        def __init__(self, context):
            super().__init__(errors)
            instances.append(self)

    supervisor = CollectorSupervisor(
        RegisteredCollector, None, SimpleNamespace(get_time=lambda: now)
    )
    for now in range(1200):
        errors[:] = [error] * (10 <= now < 1000)
        reading = supervisor.run(lambda collector: collector.read(None))
        status = supervisor.get_status()
        overheads.append(status.overhead)
        if errors:
            assert (reading, status.unavailable) == (None, reason)
    assert (reading, status.unavailable) == ("reading", "")
    assert overheads == sorted(overheads)
    assert 10 < len(instances) < 20
    assert all(collector.is_closed for collector in instances[:-1])
