"""Lists the loaded programs, with load and unload times from perf's BPF events."""

import logging
import select
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from bpfskel import perf
from bpfskel.closing import Closing

from ..limits import require_spare_descriptors
from ..model.program import Program
from .catalog import Catalog, Code
from .cpu_state import CpuState, PerCpu

log = logging.getLogger(__name__)

_FLAGS = ("bpf_event", "sample_id_all", "use_clockid", "watermark")
_RING_BYTES = 8192
_RECORD = struct.Struct("I4xH2xI8xQ")  # record type, event type, program id, time
_LOAD, _UNLOAD = 1, 2


class Listing(NamedTuple):
    """Times are nanoseconds of CLOCK_MONOTONIC, like those of samples."""

    programs: Mapping[int, Program]
    code: Mapping[int, Code]
    taken_at: int = 0  # all listed programs were loaded at this time
    added: Sequence[Program] = ()  # since the last listing
    removed: Sequence[Program] = ()
    # By program id: when the addresses of a program in `added` became valid, or until when those
    # of a program in `removed` were valid.
    changed_at: Mapping[int, int] = {}


class _LoadEvent(Closing):
    """A perf event that counts nothing, and wakes its reader when a program loads on its CPU."""

    def __init__(self, cpu: int, epoll: select.epoll) -> None:
        with ExitStack() as stack:
            event = perf.PerfEvent(
                perf.TYPE_SOFTWARE,
                perf.DUMMY,
                cpu=cpu,
                flags=_FLAGS,
                sample_type=perf.SAMPLE_TIME,
                wakeup_watermark=1,
            )
            require_spare_descriptors(stack.enter_context(event).fd)
            self.ring = perf.Ring(event, _RING_BYTES)
            epoll.register(event.fd, select.EPOLLIN)
            self._stack = stack.pop_all()

    def close(self) -> None:
        self._stack.close()
        del self.ring


class ProgramLister(Closing):
    """If the kernel refuses the perf events, change times come from polling and are less exact."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog, self._epoll = catalog, select.epoll()
        self._events = PerCpu(lambda cpu: _LoadEvent(cpu, self._epoll))
        self._taken_at = 0
        self.fd = self._epoll.fileno()  # readable after a load or an unload

    def close(self) -> None:
        self._events.close()
        self._epoll.close()

    def list(self, cpu_state: CpuState) -> Listing:
        """Raises OSError if descriptors or memory run out; the next call loses no change."""
        try:
            self._events.update_cpus(cpu_state.generations)
        except OSError as error:
            log.debug("cannot watch for new programs: %s", str(error))
        self._epoll.poll(0)
        started_at = time.monotonic_ns()
        added, removed = self._catalog.refresh()
        times, ended_at = self._read_events(), time.monotonic_ns()
        changed_at = {p.id: times.get((_LOAD, p.id), ended_at) for p in added}
        changed_at |= {p.id: times.get((_UNLOAD, p.id), self._taken_at) for p in removed}
        self._taken_at = started_at
        catalog = self._catalog
        return Listing(catalog.programs, catalog.code, started_at, added, removed, changed_at)

    def _read_events(self) -> dict[tuple[int, int], int]:
        data = b"".join([event.ring.drain() for event in self._events.values()])
        padded = data + bytes(_RECORD.size)  # a record of another type can be shorter
        records = (
            _RECORD.unpack_from(padded, 8 * start) for start in perf.find_record_offsets(data)
        )
        return {
            (event, program_id): timestamp
            for record_type, event, program_id, timestamp in records
            if record_type == perf.RECORD_BPF_EVENT
        }
