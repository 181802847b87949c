"""An fentry and fexit pair in the kernel, from loading to closing."""

import os
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from bpfskel.closing import Closing
from bpfskel.maps import Map
from bpfskel.native import Descriptor
from bpfskel.skeleton import CONSTANTS

from ... import cpus
from ...config.filters import Filter
from ...config.scale import NANOSECONDS, Scale
from ...discover.catalog import get_probe_map_name
from ...limits import require_spare_descriptors
from .template import Template

_MAX_THRESHOLD = 2**32 - 1
_MAX_OVERHEAD_NS = 2**16 - 1


class Slot(NamedTuple):
    """One accumulator on each CPU: which runs it sums, and the scale of its histogram."""

    filter: Filter | None = None
    scale: Scale = NANOSECONDS
    raw: bool = False


def require_main_thread() -> None:
    """Two threads that attach or detach at once can crash arm64, so only one ever does."""
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError("probes are attached and detached by the main thread only")


class FentryFexitPair(Closing):
    def __init__(
        self,
        template: Template,
        target: Descriptor,
        target_id: int,
        function_id: int,
        slots: Sequence[Slot] = (Slot(),),
    ) -> None:
        """The first slot sums all runs, so it has no filter."""
        require_main_thread()
        length, filters = len(slots) * cpus.get_slot_count(), [slot.filter for slot in slots[1:]]
        with ExitStack() as loading, ExitStack() as stack:
            array = Map.create_array(get_probe_map_name(target_id), template.accumulator, length)
            maps = {"accumulators": loading.enter_context(array)}
            records = array.map_records(template.accumulator, length).reshape(len(slots), -1)
            seeds = os.urandom(8 * cpus.get_slot_count())
            records["random_state"][0] = np.frombuffer(seeds, np.uint64)
            records["threshold"], records["is_filtered"] = _MAX_THRESHOLD, bool(filters)
            for slot_records, slot in zip(records, slots, strict=True):
                slot_records["scale"] = tuple(slot.scale)
            if filters:
                maps[CONSTANTS] = loading.enter_context(template.build_constants(filters))
            # They close in reverse: both links back to back, and only then the programs, because
            # a failed detach leaves the first one running until the last link goes.
            self.fentry = stack.enter_context(template.enter.load(target, function_id, maps))
            fexit = stack.enter_context(template.leave.load(target, function_id, maps))
            require_spare_descriptors(fexit.fd + 2)
            stack.enter_context(fexit.attach())
            stack.enter_context(self.fentry.attach())
            self._stack = stack.pop_all()
        self.records = dict(zip(slots, records, strict=True))
        self.all_runs = records[0]

    def close(self) -> None:
        require_main_thread()
        self._stack.close()
        del self.records, self.all_runs  # this unmaps them

    def is_in_run(self) -> NDArray[np.bool]:
        """Return for each CPU whether a run is being measured at this moment."""
        return self.all_runs["armed"].astype(bool)

    def set_share(self, share: float) -> None:
        """Measure `share` of the runs. All runs are still counted."""
        self.all_runs["threshold"] = int(share * _MAX_THRESHOLD)

    def set_overhead(self, overhead_ns: float) -> None:
        """Set the probe's own overhead, which is subtracted from each duration in a histogram."""
        for slot, records in self.records.items():
            records["own_ns"] = 0 if slot.raw else min(round(overhead_ns), _MAX_OVERHEAD_NS)
