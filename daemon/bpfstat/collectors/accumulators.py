"""A probe's per-CPU records, and their deltas between two readings."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfskel.maps import Records
from bpfskel.skeleton import get_struct_layout

from .arithmetic import Floats

_CACHE_LINE_BYTES = 64


def get_max_counters() -> int:
    return int(get_struct_layout("probe", "accumulator")["counters"].shape[0])


def get_max_filters() -> int:
    return int(get_struct_layout("probe", "options")["filters"].shape[0])


@cache
def get_accumulator_layout(counter_count: int) -> np.dtype[np.void]:
    """Return `struct accumulator` with `counter_count` counters, padded to whole cache lines."""
    layout = get_struct_layout("probe", "accumulator")
    fields = {name: field[:2] for name, field in (layout.fields or {}).items()}
    dtype, offset = np.dtype((layout["counters"].base, (counter_count,))), fields["counters"][1]
    fields["counters"] = dtype, offset
    formats, offsets = zip(*fields.values(), strict=True)
    size = -(-(offset + dtype.itemsize) // _CACHE_LINE_BYTES) * _CACHE_LINE_BYTES
    return np.dtype({"names": [*fields], "formats": formats, "offsets": offsets, "itemsize": size})


class _Offsets(NamedTuple):
    """The members' indexes in an accumulator viewed as 64-bit words, which is far faster."""

    words: np.dtype[Any]
    names: tuple[str, ...]  # of the sums
    sums: slice
    buckets: slice
    monotonic: NDArray[np.intp]  # the sums, then the counters' counts, enabled and running times


@cache
def _compute_offsets(layout: np.dtype[np.void]) -> _Offsets:
    indexes = np.arange(layout.itemsize // 8, dtype=np.uint64)
    record, names = indexes.view(layout)[0], layout["sums"].names or ()
    assert names[:2] == ("taken", "skipped")
    sums, buckets = record["sums"].tolist(), record["buckets"].view(np.uint64).tolist()
    counters = [record["counters"]["sum"][member] for member in ("count", "enabled", "running")]
    return _Offsets(
        np.dtype((np.uint64, len(indexes))),
        names,
        slice(sums[0], sums[-1] + 1),
        slice(buckets[0], buckets[-1] + 1),
        np.concatenate([sums, *counters]).astype(np.intp),
    )


class Deltas(NamedTuple):
    """Arrays have a column for each CPU."""

    sums: dict[str, Floats]  # by the members of `struct sums`
    table: Floats  # the same, as rows
    counters: Floats  # counts, enabled times and running times, each with a row for each counter
    buckets: dict[int, int]  # of all CPUs together; only those that increased

    def get_totals(self) -> dict[str, float]:
        return dict(zip(self.sums, self.table.sum(axis=1).tolist(), strict=True))


class Accumulators:
    def __init__(self, records: Records, cpus: frozenset[int] | None = None) -> None:
        """The first reading counts from the creation of `records`. `cpus` defaults to all."""
        self.records, self._offsets = records, _compute_offsets(records.dtype)
        self._excluded = [] if cpus is None else [c for c in range(len(records)) if c not in cpus]
        self._words = records.view(self._offsets.words)
        self._sums = self._words[:, self._offsets.sums].T
        self._last = np.zeros((len(self._offsets.monotonic), len(records)), np.uint64)
        self._captured: NDArray[np.uint64] | None = None
        self._last_buckets: NDArray[np.uint32] | int = 0

    def get_taken_and_skipped(self) -> NDArray[np.uint64]:
        """Return the runs so far, with a column for each CPU. This touches one cache line each."""
        return self._sums[:2].copy()

    def has_changed(self) -> bool:
        last = self._last[: len(self._sums)]
        return self._captured is not None or self._sums.tobytes() != last.tobytes()

    def capture(self) -> None:
        """Copy the records for the next `read`."""
        # A single copy keeps a CPU's members consistent, even if we are preempted.
        self._captured = self._words.copy()

    def read(self) -> Deltas:
        words = self._words.copy() if self._captured is None else self._captured
        offsets, self._captured = self._offsets, None
        current = words.T[offsets.monotonic]
        deltas, self._last = (current - self._last).astype(float), current
        if self._excluded:
            deltas[:, self._excluded] = words[self._excluded] = 0
        # Buckets have 32 bits, and their differences stay correct when they wrap.
        total = words[:, offsets.buckets].view(np.uint32).sum(axis=0, dtype=np.uint32)
        increases, self._last_buckets = total - self._last_buckets, total
        nonzero, table = increases.nonzero()[0], deltas[: len(offsets.names)]
        return Deltas(
            dict(zip(offsets.names, table, strict=True)),
            table,
            deltas[len(table) :].reshape(3, -1, len(words)),
            dict(zip(nonzero.tolist(), increases[nonzero].tolist(), strict=True)),
        )
