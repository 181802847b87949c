"""The probe's two programs for one list of counters, which are cloned for each target."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from bpfskel.cloner import ProgramCloner
from bpfskel.closing import ClosingStack
from bpfskel.maps import Map
from bpfskel.skeleton import Skeleton, get_enum_values, get_struct_layout

from ... import cpus
from ...config.filters import Filter
from ...discover.catalog import get_probe_map_name
from ...discover.kernel import Kernel
from ..accumulators import get_accumulator_layout
from ..calibration import FUNCTION, EmptyProgram
from ..filters import FilterEncoder

_PROGRAMS = ("bpfstat_enter", "bpfstat_leave")


class SharedResources(NamedTuple):
    """What all probes of one engine have in common."""

    kernel: Kernel
    perf_events: Map
    encoder: FilterEncoder


class Template(ClosingStack):
    """The originals are loaded for an empty program of our own, and never attached."""

    def __init__(
        self, shared: SharedResources, counters: Sequence[tuple[int, str]], empty: EmptyProgram
    ) -> None:
        """`counters` has each one's first slot, and the name of its `enum timing`."""
        self._encoder, self.accumulator = shared.encoder, get_accumulator_layout(len(counters))
        with ExitStack() as stack:
            skeleton = stack.enter_context(Skeleton("probe"))
            options = np.zeros(1, get_struct_layout("probe", "options"))[0]
            options["reentrant"] = not shared.kernel.guards_against_recursion
            options["typed_task"] = shared.kernel.types_the_task
            options["switch_offsets"] = shared.kernel.switch_offsets
            options["cpu_slots"], options["counters_in_use"] = cpus.get_slot_count(), len(counters)
            for index, (slot, timing) in enumerate(counters):
                options["counters"][index] = slot, get_enum_values("probe", "timing")[timing]
            self._constants = skeleton.set_constants({"probe_options": options})
            skeleton.use_map("perf_events", shared.perf_events)
            skeleton.use_map("cgroups", shared.encoder.cgroups)
            skeleton.create_array("accumulators", get_probe_map_name(empty.id), self.accumulator)
            for name in _PROGRAMS:
                skeleton.set_attach_target(name, FUNCTION, empty.program)
            skeleton.load()
            self.enter, self.leave = (ProgramCloner(skeleton, name) for name in _PROGRAMS)
            self._stack = stack.pop_all()

    def build_constants(self, filters: Sequence[Filter | None]) -> Map:
        """Return the map that replaces the constants in a clone that has filters."""
        constants = self._constants.copy()
        options = constants["probe_options"][0]
        options["filters_in_use"] = len(filters)
        options["filters"][: len(filters)] = [*map(self._encoder.encode, filters)]
        return Map.from_constants("bpfstat_filters", constants)
