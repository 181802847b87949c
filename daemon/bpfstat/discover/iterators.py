"""BPF iterators that read the program and map attributes that no system call reports."""

import logging
from contextlib import ExitStack

import numpy as np

from bpfskel.closing import ClosingStack
from bpfskel.maps import Records
from bpfskel.skeleton import Skeleton, get_struct_layout

from .kernel import Kernel, get_running_kernel
from .resource_errors import raise_if_resource_error, require_descriptors

log = logging.getLogger(__name__)


class ProgramIterator(ClosingStack):
    def __init__(self) -> None:
        self._program_layout = get_struct_layout("iterators", "program_record")
        self._array_layout = get_struct_layout("iterators", "array_record")
        with Skeleton("iterators") as skeleton, ExitStack() as stack:
            skeleton.load()
            self._programs, self._arrays = (
                stack.enter_context(
                    stack.enter_context(skeleton.get_program(name)).attach_iterator()
                )
                for name in ("bpfstat_progs", "bpfstat_arrays")
            )
            self._stack = stack.pop_all()

    def read_program_arrays(self) -> dict[int, int]:
        """Return the length of each program array by its id, without opening any map."""
        records = np.frombuffer(self._arrays.iterate(), self._array_layout).tolist()
        return {map_id: slots for map_id, slots, is_struct_ops in records if not is_struct_ops}

    def read_struct_ops_maps(self) -> list[int]:
        records = np.frombuffer(self._arrays.iterate(), self._array_layout).tolist()
        return [map_id for map_id, _, is_struct_ops in records if is_struct_ops]

    def read_sleepable_flags(self) -> dict[int, int]:
        """Return 1 or 0 for each loaded program, by its id."""
        records = self._read_records()
        return dict(zip(records["id"].tolist(), records["sleepable"].tolist(), strict=True))

    def read_reference_counts(self) -> dict[int, int]:
        """Return each program's reference count: descriptors, pins, attachments and probes."""
        records = self._read_records()
        counts = records["references"] - 1  # The iterator holds one reference itself.
        return dict(zip(records["id"].tolist(), counts.tolist(), strict=True))

    def _read_records(self) -> Records:
        return np.frombuffer(self._programs.iterate(), self._program_layout)


def open_iterator(stack: ExitStack) -> tuple[ProgramIterator | None, Kernel | None]:
    """Return (None, None) if the kernel refuses tracing programs. Resource errors propagate.

    Probes are tracing programs too, and without the iterator they could not release their targets.
    """
    require_descriptors()
    try:
        kernel = get_running_kernel()
        return stack.enter_context(ProgramIterator()), kernel
    except OSError as error:
        raise_if_resource_error(error)
        require_descriptors()
        log.debug("no tracing programs on this kernel: %s", str(error))
        return None, None
