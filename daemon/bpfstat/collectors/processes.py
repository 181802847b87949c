"""Reads the CPU time of the processes that own programs."""

import time
from pathlib import Path

from ..discover.resource_errors import suppress_unless_resource_error
from ..model.costs import UNKNOWN
from .base import CollectorContext, PolledCollector

_CPUCLOCK_SCHED = 2


class ProcessCollector(PolledCollector[dict[str, float]]):
    """An owner's processes are those of its pod, container or service, or else the holders."""

    name = "processes"

    def __init__(self, context: CollectorContext) -> None:
        self._attachments, self._cgroups = context.host.attachments, context.host.cgroups
        self._owners: dict[int, str] = {}  # by pid
        self._labels_revision = -1
        self._sources: dict[int, Path | int] = {}  # a cgroup directory or the pid, by pid
        self._totals: dict[Path | int, float] = {}

    def poll(self) -> dict[str, float]:
        """Return the CPU seconds of each owner since the last call."""
        attachments = self._attachments
        if self._labels_revision != attachments.revision:
            self._labels_revision = attachments.revision
            self._owners = {
                pid: attachments.get_labels(program_id)[0] or UNKNOWN
                for program_id in self._plan.listing.programs
                if (pid := attachments.get_holder(program_id))
            }
        cached, self._sources = self._sources, {}
        for pid in self._owners:
            with suppress_unless_resource_error():
                self._sources[pid] = cached.get(pid) or self._cgroups.get_directory(pid) or pid
        owners = {source: self._owners[pid] for pid, source in self._sources.items()}
        increases: dict[str, float] = {}
        previous_totals, self._totals = self._totals, {}
        for source, owner in owners.items():
            with suppress_unless_resource_error():
                total = self._totals[source] = _read_cpu_seconds(source)
                increase = total - previous_totals.get(source, total)
                # A restarted service counts from 0 again.
                increases[owner] = increases.get(owner, 0.0) + (total if increase < 0 else increase)
        return increases


def _read_cpu_seconds(source: Path | int) -> float:
    if isinstance(source, int):
        return time.clock_gettime(~source << 3 | _CPUCLOCK_SCHED)
    return int((source / "cpu.stat").read_bytes().split()[1]) / 1e6
