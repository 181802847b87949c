"""One sampling event on every CPU, and the weight of each of its samples."""

import math
import os
import random
import time
from contextlib import ExitStack

import numpy as np

from bpfskel import perf
from bpfskel.closing import Closing

from ... import cpus
from ...config.event import Event
from ...discover.cpu_state import PerCpu
from ...discover.workloads import can_sample_cgroups
from ...limits import require_spare_descriptors
from ..arithmetic import Floats
from ..base import UnavailableError
from ..cpu_events import open_event
from .rates import IDLE_RATE
from .stacks import LINK_REGISTER, SAMPLE_TYPE, ProgramAddresses, Samples, StackParser, Throttling

_ARM64 = os.uname().machine == "aarch64"
_FLAGS = frozenset({"exclude_callchain_user", "sample_id_all", "use_clockid", "watermark"})
_MAX_RECORD_BYTES = 2048
# Setting a period is a cross-CPU call. It is randomised regularly even at a constant rate,
# so that the timer cannot stay in phase with periodic work.
_MIN_PERIOD_AGE_SECONDS, _MAX_PERIOD_AGE_SECONDS = 1.0, 3.0
_JITTER = 0.25  # A wider range makes a period close to a workload's less likely.
_SHORT_THROTTLE_NS = 30_000_000
_MAX_THROTTLED_SHARE = 0.2  # of a busy CPU's time


def _add_jitter(period: float) -> int:
    # A timer cannot fire more often than the kernel's clock ticks.
    min_period = time.clock_getres(time.CLOCK_MONOTONIC) * 1e9 / (1 - _JITTER)
    return int(max(period, min_period) * random.uniform(1 - _JITTER, 1 + _JITTER))


class SamplingEvent(Closing):
    def __init__(self, event: Event, cpu: int, period: int, ring_bytes: int, pid: int = -1) -> None:
        # The watermark is never reached, so the kernel never wakes a reader.
        fields = {"sample_period": period, "sample_type": SAMPLE_TYPE, "wakeup_watermark": 2**31}
        if can_sample_cgroups():
            fields["sample_type"] |= perf.SAMPLE_CGROUP
        if _ARM64:
            fields["sample_type"] |= perf.SAMPLE_REGS_INTR
            fields["sample_regs_intr"] = LINK_REGISTER
        with ExitStack() as stack:
            sampling = event._replace(flags=event.flags | _FLAGS)
            self.event = stack.enter_context(open_event(sampling, cpu, None, pid, **fields))
            require_spare_descriptors(self.event.fd)
            self.ring = perf.Ring(self.event, ring_bytes)
            stack.pop_all()

    def close(self) -> None:
        self.event.close()
        del self.ring


class SampleStream(Closing):
    def __init__(self, event: Event, period: float, ring_bytes: int, frame_pointers: bool) -> None:
        self._event, self._first_period, self._ring_bytes = event, period, ring_bytes
        self.events = PerCpu(self._open_event)
        self._parser = StackParser(_ARM64, frame_pointers, can_sample_cgroups())
        self._drained: list[bytes] = []
        # These arrays are by CPU.
        self._periods, self._set_at, self._unassigned = np.zeros((3, cpus.get_slot_count()))
        self._overflowed = np.zeros(cpus.get_slot_count(), bool)

    def close(self) -> None:
        self.events.close()

    def drain(self) -> bytes:
        """Move the rings' records to memory, where they wait for `read`, and return them."""
        chunks = [event.ring.drain() for event in self.events.values()]
        for (cpu, event), chunk in zip(self.events.items(), chunks, strict=True):
            if len(chunk) > event.ring.size - _MAX_RECORD_BYTES:
                self._overflowed[cpu] = True
        self._drained.append(b"".join(chunks))
        return self._drained[-1]

    def read(self, addresses: ProgramAddresses, until: int) -> tuple[Samples, Floats]:
        """Return the new samples, and the count of the event that each represents."""
        self.drain()
        samples, throttling = self._parser.parse(b"".join(self._drained), addresses, until)
        counts = np.bincount(samples.cpus, minlength=cpus.get_slot_count())
        amounts = self._compute_weights(samples, counts.astype(float), throttling, until)
        self._drained, self._overflowed[:] = [], False
        return samples, amounts

    def _compute_weights(
        self, samples: Samples, counts: Floats, throttling: list[Throttling], until: int
    ) -> Floats:
        raise NotImplementedError

    def _distribute_unassigned(self, counts: Floats) -> Floats:
        """Share each CPU's unassigned amount among its samples, if it has any."""
        per_sample: Floats = self._unassigned / np.maximum(counts, 1)
        self._unassigned *= counts == 0
        return per_sample

    def _open_event(self, cpu: int) -> SamplingEvent:
        self._periods[cpu], self._set_at[cpu] = _add_jitter(self._first_period), time.monotonic()
        return SamplingEvent(self._event, cpu, int(self._periods[cpu]), self._ring_bytes)


class TimerStream(SampleStream):
    """The weight of a cpu-clock sample is its period, in nanoseconds."""

    def __init__(self, event: Event, period: float, ring_bytes: int, frame_pointers: bool) -> None:
        super().__init__(event, period, ring_bytes, frame_pointers)
        self._read_until = time.monotonic_ns()
        self._throttled_since: dict[int, int] = {}

    def set_rates(self, rates: Floats) -> None:
        """`rates` is indexed by CPU. Call this right after `read`."""
        now, periods = time.monotonic(), 1e9 / np.maximum(rates, 0.1)
        age = now - self._set_at
        is_outdated = np.abs(np.log(np.maximum(self._periods, 1) / periods)) > math.log(1.5)
        is_outdated[list(self._throttled_since)] = True  # a new period also ends throttling
        due = (age >= _MIN_PERIOD_AGE_SECONDS) & (is_outdated | (age >= _MAX_PERIOD_AGE_SECONDS))
        for cpu in self.events.keys() & np.flatnonzero(due).tolist():
            # The timer restarts, which on average loses half a period.
            self._unassigned[cpu] += self._periods[cpu] / 2
            self._periods[cpu], self._set_at[cpu] = _add_jitter(periods[cpu]), now
            self.events[cpu].event.set_period(int(self._periods[cpu]))

    def _compute_weights(
        self, samples: Samples, counts: Floats, throttling: list[Throttling], until: int
    ) -> Floats:
        elapsed = until - self._read_until
        throttled, while_ticking = self._sum_throttled_ns(throttling, until)
        self._read_until = until
        # A full ring has lost its last samples, so the others are scaled to the elapsed time.
        self._unassigned += np.maximum(elapsed - counts * self._periods, 0) * self._overflowed
        amounts: Floats = (self._periods + self._distribute_unassigned(counts))[samples.cpus]
        if throttled.any():
            # Throttling lasts until the next tick, so for long only on an idle CPU without ticks.
            idle = np.bincount(samples.cpus, samples.idle, cpus.get_slot_count())
            amounts += samples.idle * (throttled / np.maximum(idle, 1))[samples.cpus]
            busy = (counts > idle) & (self._periods < 0.5e9 / IDLE_RATE)
            if (while_ticking[busy] > _MAX_THROTTLED_SHARE * max(elapsed, 1e9)).any():
                raise UnavailableError("throttled")
        return amounts

    def _sum_throttled_ns(self, throttling: list[Throttling], until: int) -> tuple[Floats, Floats]:
        """Return each CPU's throttled time, and the part of it that ended within a few ticks."""
        throttled, while_ticking = np.zeros((2, cpus.get_slot_count()))
        since = self._throttled_since
        for cpu, time_ns, is_start in throttling:
            if is_start:
                since[cpu] = time_ns
            else:
                span = max(time_ns - since.pop(cpu, time_ns), 0)
                throttled[cpu] += span
                while_ticking[cpu] += span * (span < _SHORT_THROTTLE_NS)
        for cpu, time_ns in since.items():
            throttled[cpu] += max(until - time_ns, 0)
            since[cpu] = max(until, time_ns)
        return throttled, while_ticking

    def _open_event(self, cpu: int) -> SamplingEvent:
        self._throttled_since.pop(cpu, None)
        return super()._open_event(cpu)


class CounterStream(SampleStream):
    """The samples of a hardware event share its count, which corrects for any that are missing.

    Its period never changes, since a quiet CPU would lose its progress and never reach a sample.
    """

    def __init__(self, event: Event, period: float, ring_bytes: int, frame_pointers: bool) -> None:
        super().__init__(event, period, ring_bytes, frame_pointers)
        self._values: dict[int, perf.CounterValue] = {}

    def _compute_weights(
        self, samples: Samples, counts: Floats, throttling: list[Throttling], until: int
    ) -> Floats:
        for cpu in self.events.keys() & np.flatnonzero(counts).tolist():
            before = self._values[cpu]
            now = self._values[cpu] = self.events[cpu].event.read() or before
            count, enabled, running = (new - old for new, old in zip(now, before, strict=True))
            self._unassigned[cpu] += count * enabled / max(running, 1)
        return self._distribute_unassigned(counts)[samples.cpus]

    def _open_event(self, cpu: int) -> SamplingEvent:
        self._values[cpu] = perf.CounterValue(0, 0, 0)
        return super()._open_event(cpu)
