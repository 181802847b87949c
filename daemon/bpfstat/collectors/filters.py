"""Encodes filters for the BPF programs."""

import os
from collections.abc import Iterable, Mapping
from itertools import count
from pathlib import Path

import numpy as np

from bpfskel.closing import Closing
from bpfskel.maps import CGROUP_ARRAY, Map
from bpfskel.native import Descriptor
from bpfskel.skeleton import get_enum_values, get_struct_layout

from ..config.filters import Filter, Operator
from ..config.settings import MeasurementConfig

MAX_CGROUPS = 1024
_OUTCOMES = {
    Operator.EQ: ("EQUAL",),
    Operator.NE: ("LESS", "GREATER"),
    Operator.LT: ("LESS",),
    Operator.LE: ("LESS", "EQUAL"),
    Operator.GT: ("GREATER",),
    Operator.GE: ("GREATER", "EQUAL"),
    Operator.AND: ("BIT_IN_COMMON",),
}


def get_filter_cgroups(measurements: Iterable[MeasurementConfig]) -> set[Path]:
    filters = (f for m in measurements for f in (*m.filters.values(), m.function_filter))
    return {path for parsed in filters if parsed for path in parsed.cgroups}


class FilterEncoder(Closing):
    """A filter refers to a slot of `cgroups`, which is updated if the cgroup is recreated."""

    def __init__(self) -> None:
        self.cgroups = Map.from_descriptors(CGROUP_ARRAY, "bpfstat_cgroups", MAX_CGROUPS)
        self._slots: dict[Path, int] = {}
        self._inodes: dict[Path, int | None] = {}

    def close(self) -> None:
        self.cgroups.close()

    def set_cgroups(self, measurements: Mapping[int, MeasurementConfig]) -> None:
        paths = get_filter_cgroups(measurements.values())
        for path in self._slots.keys() - paths:
            self.cgroups.remove(self._slots.pop(path))
            del self._inodes[path]
        for path in paths - self._slots.keys():
            self._slots[path] = next(slot for slot in count() if slot not in self._slots.values())
            self._inodes[path] = None
        self.refresh()

    def refresh(self) -> None:
        """Point each slot at the cgroup that has its path now. An empty slot matches no task."""
        for path, slot in self._slots.items():
            try:
                if (inode := path.stat().st_ino) != self._inodes[path]:
                    with Descriptor(os.open(path, os.O_RDONLY | os.O_DIRECTORY)) as directory:
                        self.cgroups.put(slot, directory)
                    self._inodes[path] = inode
            except OSError:  # the next call tries again
                if self._inodes[path]:
                    self.cgroups.remove(slot)
                    self._inodes[path] = None

    def encode(self, parsed: Filter | None) -> np.void:
        """Return a `struct filter`. None matches everything."""
        terms, outcomes = get_enum_values("probe", "term"), get_enum_values("probe", "outcome")
        record: np.void = np.zeros(1, get_struct_layout("probe", "filter"))[0]
        for clause in parsed.clauses if parsed else ():
            for term, operator, value in clause:
                entry = record["comparisons"][record["length"]]
                value = self._slots[value] if isinstance(value, Path) else value
                data = value if isinstance(value, bytes) else value.to_bytes(8, "little")
                entry["value"] = np.frombuffer(data.ljust(entry["value"].nbytes, b"\0"), np.uint64)
                entry["term"] = terms[term.name]
                entry["accepted"] = sum(outcomes[name] for name in _OUTCOMES[operator])
                record["length"] += 1
            entry["ends_clause"] = True
        return record
