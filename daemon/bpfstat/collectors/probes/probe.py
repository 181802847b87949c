"""The probe on one program."""

import time
from collections.abc import Mapping, Sequence

import numpy as np

from bpfskel import loaded
from bpfskel.closing import Closing

from ...model.counters import TIME, Counters
from ...model.program import Program
from ..accumulators import Accumulators
from ..arithmetic import compute_rate
from ..calibration import RARE
from .factory import ProbeFactory
from .pair import FentryFexitPair
from .views import ProbeConfig, ProbeState, ProbeView, ViewReader

_MIN_RATIO = 0.87  # a smaller change of the share does not justify a reading
_MAX_CAPTURE_ATTEMPTS, _CAPTURE_RETRY_SECONDS = 50, 0.001


class Probe(Closing):
    def __init__(
        self, program: Program, factory: ProbeFactory, views: Mapping[int, ProbeView], timed: bool
    ) -> None:
        """`timed` is whether the kernel's statistics are enabled, which time the probe too."""
        self.program, self.factory = program, factory
        self.config = ProbeConfig.from_views(views.values())
        with loaded.open_by_id(loaded.ObjectKind.PROGRAM, program.id) as target:
            target_ids = target, program.id, program.function_id
            self._pair = FentryFexitPair(factory.template, *target_ids, self.config.slots)
        self._counts = Accumulators(self._pair.all_runs)
        self._counted = self._counts.get_taken_and_skipped()
        self._entry_counts = self._pair.fentry.get_run_counts()
        self.share, self._timed_share = 1.0, float(timed)
        self.read_at = self._polled_at = time.monotonic()
        self.rate = 0.0  # runs per second on the busiest CPU
        self._runs = self._measured = 0  # since the last reading
        self.nested_seconds = 0.0  # the overhead of its extensions' probes since then
        self._nested_ns = 0.0  # that overhead per run, in the previous interval
        self._readers: dict[int, ViewReader] = {}
        self.states: dict[int, ProbeState] = {}  # by measurement
        self.set_views(views)

    def close(self) -> None:
        self._pair.close()
        del self._counts, self._readers  # this unmaps the accumulators

    @property
    def has_new_counts(self) -> bool:
        return any(reader.pending or reader.has_changed() for reader in self._readers.values())

    @property
    def may_wrap(self) -> bool:
        """Return whether it must be read before a bucket overflows."""
        return self._measured > 2**30

    def set_views(self, views: Mapping[int, ProbeView]) -> None:
        previous = self._readers
        if views == {handle: reader.view for handle, reader in previous.items()}:
            return
        readers = {
            handle: previous[handle]
            if handle in previous and previous[handle].view == view
            else ViewReader(view, self.program, self.factory, self._pair.records)
            for handle, view in views.items()
        }
        self._replace_readers(self, readers)

    def replace(self, old: Probe) -> None:
        """Count from the moment at which the old probe is read for the last time."""
        self._replace_readers(old, self._readers)
        self.rate = old.rate
        self.set_share(old.share)

    def restart(self) -> None:
        """Count from this moment, since the kernel's statistics have counted the runs so far."""
        for reader in self._readers.values():
            reader.restart()
        self._entry_counts = self._pair.fentry.get_run_counts()

    def set_share(self, share: float) -> None:
        if not _MIN_RATIO < share / self.share < 1 / _MIN_RATIO or share == 1 != self.share:
            # Runs that are scaled up together must have been subsampled alike.
            self._pair.set_share(share)
            self._read_views()
            self.share = share

    def poll(self) -> tuple[int, int]:
        """Update the rate, which is cheaper than reading. Return the new and the measured runs."""
        now, counted = time.monotonic(), self._counts.get_taken_and_skipped()
        deltas, max_runs, runs, measured = counted - self._counted, 0, 0, 0
        if np.count_nonzero(deltas):
            deltas[1] += deltas[0]
            (measured, runs), max_runs = deltas.sum(axis=1).tolist(), int(deltas[1].max())
            self._runs, self._measured = self._runs + runs, self._measured + measured
        self.rate = compute_rate(max_runs, now - self._polled_at, self.rate)
        self._counted, self._polled_at = counted, now
        return runs, measured

    def collect(self) -> dict[int, Counters]:
        """Return each measurement's counters since the last call."""
        self._read_views()
        counters = {handle: reader.pending for handle, reader in self._readers.items()}
        for reader in self._readers.values():
            reader.pending = {}
        return counters

    def _replace_readers(self, old: Probe, readers: dict[int, ViewReader]) -> None:
        new = {h: reader for h, reader in readers.items() if reader is not old._readers.get(h)}
        self._capture_records(old, [*old._readers.values(), *new.values()])
        old._read_views()
        for handle, reader in new.items():
            reader.restart()
            if handle in old._readers:
                reader.inherit_pending(old._readers[handle])
        self._readers = readers
        self._update_overheads(rare=False)
        self.states = {handle: reader.state for handle, reader in readers.items()}

    def _capture_records(self, old: Probe, readers: Sequence[ViewReader]) -> None:
        """Copy the accumulators at a moment when both probes have counted the same runs."""
        # A run between two of the copies would count for neither reader, or for both.
        for _ in range(_MAX_CAPTURE_ATTEMPTS):
            before = old._counts.get_taken_and_skipped()
            for reader in readers:
                reader.capture()
            # The newer probe is entered first, and a CPU can be interrupted before the older one.
            is_between = (self._pair.is_in_run() & ~old._pair.is_in_run()).any()
            if np.array_equal(before, old._counts.get_taken_and_skipped()):
                if not is_between:
                    return
                time.sleep(_CAPTURE_RETRY_SECONDS)

    def _read_views(self) -> None:
        now = time.monotonic()
        if any(reader.has_changed() for reader in self._readers.values()):
            before, self._entry_counts = self._entry_counts, self._pair.fentry.get_run_counts()
            timed, missed = (self._entry_counts[i] - before[i] for i in (1, 2))
            if self._runs:
                self._timed_share = min(timed / self._runs, 1.0)
                self._nested_ns = self.nested_seconds * 1e9 / self._runs
                self._update_overheads(rare=self._runs < RARE * (now - self.read_at))
                self.nested_seconds, self._runs, self._measured = 0.0, 0, 0
            for reader in self._readers.values():
                reader.read(missed, is_subsampled=self.share < 1)
            self.states = {handle: reader.state for handle, reader in self._readers.items()}
        self.read_at = now

    def _update_overheads(self, rare: bool) -> None:
        overheads = self.factory.get_overheads(self._timed_share, self._nested_ns, rare)
        self._pair.set_overhead(overheads[TIME].value)
        for reader in self._readers.values():
            reader.set_overheads(overheads)
