"""The interface between the engine and its collectors."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

from bpfskel.closing import Closing

from ..config.settings import MeasurementConfig, Settings
from ..discover.cpu_state import CpuState
from ..discover.host import Host
from ..discover.listing import Listing
from ..discover.selection import ProbePolicy
from ..model.counters import Counters
from ..model.metrics import Series
from ..model.snapshot import Estimate
from .calibration import EmptyProgram

ALL_PROGRAMS = 0  # replaces the program id in a demand that concerns all programs
_MAX_POLL_INTERVAL_SECONDS = 10.0


class CollectorContext(NamedTuple):
    host: Host
    empty_program: EmptyProgram  # for calibration


class Plan(NamedTuple):
    """What the collectors are to measure. They never modify it."""

    settings: Settings
    listing: Listing
    cpus: CpuState
    measurements: Mapping[int, MeasurementConfig]  # by handle
    policies: Mapping[int, Mapping[int, ProbePolicy]]  # by handle and program id
    revision: int  # incremented whenever `measurements` or `policies` change
    has_unprobed_programs: bool  # some measured program has no probe
    run_rates: Mapping[int, float] | None  # runs per second by program id, if the kernel counts
    # Takes each program's cost on all CPUs together, and returns the sum on the busiest CPU.
    get_busiest_cpu_load: Callable[[Mapping[int, float]], float]

    @property
    def needs_cost_totals(self) -> bool:
        return any(config.has_totals for config in self.measurements.values())


class Demand(NamedTuple):
    # By program id or ALL_PROGRAMS: the share of the busiest CPU that measuring all runs takes.
    costs: Mapping[int, float] = {}
    busy_programs: Collection[int] = ()  # later collectors should check these too
    surged: bool = False  # the costs have risen so fast that a collection is due


class CollectorStatus(NamedTuple):
    overhead: float = 0.0  # total seconds
    unavailable: str = ""  # the reason
    subtracted: Mapping[str, Estimate] = {}  # by event
    supported: Mapping[str, bool] = {}  # by event
    run_cost: float = 0.0  # the seconds that it adds to a measured run
    series: Sequence[Series] = ()  # exported unchanged


class UnavailableError(Exception):
    """A collector cannot work at present. The argument is the reason that users are shown."""


class Collector[Reading](Closing):
    """One source of counters. If a method raises, the collector is closed and later recreated."""

    name: ClassVar[str]
    is_per_measurement = False  # its CPU time is charged to the measurements that request probes
    wake_at = math.inf  # the engine calls `wake` at this monotonic time

    def __init__(self, context: CollectorContext) -> None:
        pass

    def close(self) -> None:
        pass

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return True

    def prepare_snapshot(self) -> None:
        """Do work that only a snapshot needs, before any collector loads programs or maps."""

    def apply_plan(self, plan: Plan) -> Collection[int]:
        """Adapt to `plan`, and return the programs that every collector must read at once."""
        self._plan = plan
        return ()

    def read(self, required: Collection[int] | None) -> Reading | None:
        """Return what is new for the `required` programs, or for all if that is None."""
        return None

    def get_demand(self, busy_programs: Collection[int]) -> Demand:
        """Return what measuring would cost now. The engine calls this three times a second."""
        return Demand()

    def apply_shares(self, shares: Mapping[int, float]) -> None:
        """Measure this share of each demand."""

    def wake(self) -> None:
        """Do work that cannot wait for the next collection."""

    def get_status(self) -> CollectorStatus:
        return CollectorStatus()


class PolledCollector[Reading](Collector[Reading]):
    """Reads totals that only snapshots with cost totals show. An OSError only delays them."""

    _polled_at = -math.inf

    @staticmethod
    def is_needed(plan: Plan) -> bool:
        return plan.needs_cost_totals

    def read(self, required: Collection[int] | None) -> Reading | None:
        if required is None or time.monotonic() > self._polled_at + _MAX_POLL_INTERVAL_SECONDS:
            self._polled_at = time.monotonic()
            with suppress(OSError):
                return self.poll()
        return None

    def poll(self) -> Reading:
        raise NotImplementedError


class ProgramCounters(dict[int, Counters]):
    """A reading of exact increases by program id, which are added to the programs' rows."""


class Readings(dict[str, Any]):
    """One collection's readings, by collector name. A stopped collector's is None."""

    def get_reading[Reading](self, collector_type: type[Collector[Reading]]) -> Reading | None:
        return self.get(collector_type.name)
