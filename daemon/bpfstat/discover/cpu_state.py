"""Tracks online CPUs and their utilization, and reopens per-CPU objects after hotplug."""

import os
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfskel.closing import Closing

from .. import cpus

_TICK_SECONDS = 1 / os.sysconf("SC_CLK_TCK")
_MIN_INTERVAL_SECONDS = 0.2  # /proc/stat has a resolution of one tick


class CpuState(NamedTuple):
    # A generation number for each measurable CPU, which changes after it has been offline.
    generations: Mapping[int, int]
    busy: NDArray[np.float64] | None  # recent utilization of each CPU, excluding this process
    online: int  # the number of online CPUs, including skipped ones


class CpuMonitor:
    """Reads only sysfs and /proc, so it interrupts no CPU."""

    def __init__(self) -> None:
        self._busy: NDArray[np.float64] | None = None
        self._previous = time.monotonic(), time.process_time(), _read_idle_seconds()

    def read(self, skipped_cpus: frozenset[int]) -> CpuState:
        generations, online = {}, cpus.get_online_cpus()
        for cpu in online - skipped_cpus:
            # The kernel removes this directory while the CPU is offline, so its inode changes.
            with suppress(FileNotFoundError):
                generations[cpu] = os.stat(f"{cpus.SYSFS}/cpu{cpu}/topology").st_ino
        if (elapsed := time.monotonic() - self._previous[0]) >= _MIN_INTERVAL_SECONDS:
            _, own_seconds, idle = self._previous
            self._previous = time.monotonic(), time.process_time(), _read_idle_seconds()
            busy = np.nan_to_num(elapsed - _TICK_SECONDS - (self._previous[2] - idle))
            # Subtract our CPU time from the busiest CPUs in order, since we may have migrated.
            order = np.argsort(-busy)
            preceding = np.cumsum(busy[order]) - busy[order]
            busy[order] -= np.maximum(self._previous[1] - own_seconds - preceding, 0)
            self._busy = np.clip(busy / elapsed, 0, 1)
        return CpuState(generations, self._busy, len(online))


def _read_idle_seconds() -> NDArray[np.float64]:
    """Return each CPU's idle time since boot, which is NaN for an offline one."""
    idle = np.full(cpus.get_slot_count(), np.nan)
    with open("/proc/stat", "rb") as file:
        next(file)
        for line in file:
            if not line.startswith(b"cpu"):
                break
            name, _, _, _, idle_ticks, iowait_ticks, _ = line.split(maxsplit=6)
            idle[int(name[3:])] = int(idle_ticks) + int(iowait_ticks)
    idle *= _TICK_SECONDS
    return idle


class PerCpu[T: Closing](dict[int, T], Closing):
    """Holds perf events by CPU. Those of a CPU that has been offline never count again."""

    def __init__(self, open_event: Callable[[int], T]) -> None:
        self._open_event = open_event
        self._generations: dict[int, int] = {}

    def close(self) -> None:
        self.update_cpus({})

    def update_cpus(self, generations: Mapping[int, int]) -> None:
        """Close and reopen the events of CPUs whose generation changed."""
        if generations == self._generations:
            return
        changed = {cpu for cpu, _ in generations.items() ^ self._generations.items()}
        for cpu in changed & self.keys():
            self.discard(cpu)
        for cpu in sorted(changed & generations.keys()):
            try:
                self[cpu] = self._open_event(cpu)
                self._generations[cpu] = generations[cpu]
            except OSError:
                if cpu in cpus.get_online_cpus():
                    raise

    def discard(self, cpu: int) -> None:
        """Close a CPU's events, so that the next `update_cpus` reopens them."""
        del self._generations[cpu]
        self.pop(cpu).close()
