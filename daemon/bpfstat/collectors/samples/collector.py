"""Samples kernel stacks from perf ring buffers, and charges each to its innermost program."""

import logging
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ... import cpus
from ...config.event import Event
from ...config.events import parse_events
from ...discover.kernel import get_running_kernel
from ...discover.resource_errors import raise_if_resource_error
from ...model.counters import TIME, Method
from ..arithmetic import Floats, summarize_values
from ..base import (
    ALL_PROGRAMS,
    Collector,
    CollectorContext,
    CollectorStatus,
    Demand,
    Plan,
    UnavailableError,
)
from . import side_band
from .hook_symbols import HookSymbols, HookTable
from .rates import compute_full_rate, compute_recent_load, compute_sampling_rates
from .stacks import ProgramAddresses, Samples
from .streams import CounterStream, SampleStream, SamplingEvent, TimerStream

log = logging.getLogger(__name__)

# Below these values samples are missing or truncated, in ways that cannot be corrected.
_MIN_SYSCTLS = {
    "throttled": (Path("/proc/sys/kernel/perf_event_max_sample_rate"), 1000),
    "shallow_stacks": (Path("/proc/sys/kernel/perf_event_max_stack"), 32),
}
_EVENTS_PER_SECOND = {"cycles": 4e9, "instructions": 8e9}  # approximately, on a busy CPU
_COUNTER_RATE = 0.4  # of the timer's
_RING_BYTES_PER_HZ = 256
_BUSY_PROGRAM_COUNT = 4
_MIN_SAMPLE_NS, _MAX_SAMPLE_NS = 1000, 200_000  # a calibration outside this range was disturbed


class SampleReading(NamedTuple):
    streams: Mapping[str, tuple[Samples, Floats]]  # by event, with each sample's amount of it
    hook_table: HookTable


class SampleCollector(Collector[SampleReading]):
    name = Method.SAMPLE

    def __init__(self, context: CollectorContext) -> None:
        self._empty, self._hook_symbols = context.empty_program, HookSymbols()
        self._timer: TimerStream | None = None
        self._streams: dict[str, SampleStream] = {}
        self._supported: dict[str, bool] = {}
        self._sample_seconds = self._overhead = 0.0
        self._share, self._load_updated_at = 1.0, 0.0
        self._load = np.zeros(cpus.get_slot_count())

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.has_unprobed_programs

    def close(self) -> None:
        while self._streams:
            self._streams.popitem()[1].close()

    def apply_plan(self, plan: Plan) -> Collection[int]:
        for reason, (sysctl, minimum) in _MIN_SYSCTLS.items():
            if int(sysctl.read_bytes()) < minimum:
                raise UnavailableError(reason)
        if not any(plan.listing.code.values()):
            interpreted = not any(program.jited for program in plan.listing.programs.values())
            raise UnavailableError("not_jited" if interpreted else "addresses_hidden")
        self._plan, online = plan, list(plan.cpus.generations)
        self._rates = np.zeros(cpus.get_slot_count())
        busy, now = plan.cpus.busy, time.monotonic()
        if busy is not None:
            self._load = compute_recent_load(self._load, busy, now - self._load_updated_at)
            busy, self._load_updated_at = self._load[online], now
        default_rates = compute_sampling_rates(busy, len(online), plan.settings.budget)
        self._rates[online] = plan.settings.sample_rate or default_rates
        if not self._timer:
            self._addresses = ProgramAddresses(plan.listing)
            self._sample_seconds = self._measure_sample_seconds()
            rate = self._rates.max(initial=1)
            clock = _parse_event("cpu-clock")._replace(flags=side_band.FLAGS)
            self._timer = TimerStream(clock, 1e9 / rate, *self._get_ring_options())
            self._streams[TIME] = self._timer
        self._addresses.update_programs(plan.listing)
        if plan.settings.sample_counters != bool(self._supported):
            self._switch_counters(plan.settings.sample_counters)
        for stream in self._streams.values():
            stream.events.update_cpus(plan.cpus.generations)
        return ()

    def read(self, required: Collection[int] | None) -> SampleReading:
        assert self._timer
        cpu_time, listing = time.thread_time(), self._plan.listing
        streams = {
            event: stream.read(self._addresses, listing.taken_at)
            for event, stream in self._streams.items()
        }
        self._overhead += sum(len(values) for _, values in streams.values()) * self._sample_seconds
        # Reading kallsyms is slow, so it must not wait for a program that may be short-lived.
        needs_symbols = any(not program.own for program in listing.programs.values())
        needs_symbols |= any(m.catch_new_programs for m in self._plan.measurements.values())
        hook_table = self._hook_symbols.update_table(streams[TIME][0].side_band, needs_symbols)
        self._timer.set_rates(np.minimum(self._rates, self._rates.max() * self._share))
        self._overhead += time.thread_time() - cpu_time
        return SampleReading(streams, hook_table)

    def get_demand(self, busy_programs: Collection[int]) -> Demand:
        cpu_time = time.thread_time()
        data = b"".join([stream.drain() for stream in self._streams.values()])
        busiest = self._addresses.get_most_sampled(data, _BUSY_PROGRAM_COUNT) if data else []
        self._overhead += time.thread_time() - cpu_time
        rate = self._rates.max() * (1 + _COUNTER_RATE * (len(self._streams) - 1))
        return Demand({ALL_PROGRAMS: float(rate) * self._sample_seconds}, busiest)

    def apply_shares(self, shares: Mapping[int, float]) -> None:
        self._share = 1.0 if self._plan.settings.sample_rate else shares[ALL_PROGRAMS]

    def get_status(self) -> CollectorStatus:
        return CollectorStatus(self._overhead, supported=self._supported)

    def _get_ring_options(self) -> tuple[int, bool]:
        """Return the size of a ring, and whether the kernel unwinds by frame pointers."""
        frame_pointers = False
        with suppress(OSError):
            frame_pointers = get_running_kernel().unwinds_by_frame_pointer
        rate = int(self._plan.settings.sample_rate or compute_full_rate(self._plan.settings.budget))
        return _RING_BYTES_PER_HZ << rate.bit_length(), frame_pointers

    def _switch_counters(self, is_enabled: bool) -> None:
        self._supported = {}
        for name in self._streams.keys() - {TIME}:
            self._streams.pop(name).close()
        plan = self._plan
        rates = compute_sampling_rates(None, len(plan.cpus.generations), plan.settings.budget)
        for name, per_second in _EVENTS_PER_SECOND.items() if is_enabled else ():
            event = _parse_event(name)._replace(flags=frozenset({"exclude_user"}))
            period = per_second / (rates.max(initial=1) * _COUNTER_RATE * self._share)
            stream = self._streams[name] = CounterStream(event, period, *self._get_ring_options())
            try:
                stream.events.update_cpus(plan.cpus.generations)
            except OSError as error:
                raise_if_resource_error(error)
                log.debug("cannot sample %s: %s", name, str(error))
                self._streams.pop(name).close()
            self._supported[name] = name in self._streams

    def _measure_sample_seconds(self) -> float:
        """Return the seconds that one sample takes with its interrupt, from how it slows a loop."""
        runs, costs = self._empty.get_batch_size() * 5, []

        def measure_loop_ns() -> int:
            # Thread time would leave out interrupts on kernels that account for them separately.
            start = time.monotonic_ns()
            self._empty.program.run(runs)
            return time.monotonic_ns() - start

        for _ in range(5):
            baseline_ns = min(measure_loop_ns(), measure_loop_ns())
            period = max(baseline_ns // 5, 200_000)
            with SamplingEvent(_parse_event("cpu-clock"), -1, period, ring_bytes=1 << 14, pid=0):
                sampled_ns = min(measure_loop_ns(), measure_loop_ns())
            costs.append((sampled_ns - baseline_ns) / max(sampled_ns / period, 1))
        return min(max(summarize_values(costs).value, _MIN_SAMPLE_NS), _MAX_SAMPLE_NS) / 1e9


def _parse_event(name: str) -> Event:
    [[event]] = parse_events([name])
    return event
