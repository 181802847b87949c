"""perf_event_open, and the ring buffers of its events."""

import ctypes
import fcntl
import mmap
import os
import struct
import threading
import time
from collections.abc import Iterable
from ctypes import byref, c_long, c_uint32, c_uint64
from typing import NamedTuple

from .native import Descriptor, check_libc_result, libc

TYPE_HARDWARE, CPU_CYCLES, INSTRUCTIONS = 0, 0, 1
TYPE_SOFTWARE, CPU_CLOCK, DUMMY = 1, 0, 9
SAMPLE_TID, SAMPLE_TIME, SAMPLE_CALLCHAIN, SAMPLE_CPU, SAMPLE_REGS_INTR = 2, 4, 32, 128, 1 << 18
SAMPLE_CGROUP = 1 << 21
RECORD_LOST, RECORD_KSYMBOL, RECORD_CGROUP = 2, 17, 19
RECORD_THROTTLE, RECORD_UNTHROTTLE, RECORD_SAMPLE, RECORD_BPF_EVENT = 5, 6, 9, 18

_SYSCALL = {"x86_64": 298, "aarch64": 241}
_CLOSE_ON_EXEC = 8
_READ_FORMAT = 3  # PERF_FORMAT_TOTAL_TIME_ENABLED and _RUNNING
_SET_PERIOD = 0x40082404
_DATA_HEAD, _DATA_TAIL = 128, 129  # words of struct perf_event_mmap_page
_READING = struct.Struct("QQQ")
_FLAG_BITS = {
    "pinned": 2,
    "exclusive": 3,
    "exclude_user": 4,
    "exclude_kernel": 5,
    "exclude_hv": 6,
    "exclude_idle": 7,
    "watermark": 14,
    "sample_id_all": 18,
    "exclude_host": 19,
    "exclude_guest": 20,
    "exclude_callchain_user": 22,
    "use_clockid": 25,
    "ksymbol": 29,
    "bpf_event": 30,
    "cgroup": 32,
}
# Releasing a lock and taking it again is a memory barrier, which arm64 needs around a ring's data.
_BARRIER = threading.Lock()


class Attributes(ctypes.Structure):
    _fields_ = (
        ("type", c_uint32),
        ("size", c_uint32),
        ("config", c_uint64),
        ("sample_period", c_uint64),
        ("sample_type", c_uint64),
        ("read_format", c_uint64),
        ("flags", c_uint64),
        ("wakeup_watermark", c_uint32),
        ("bp_type", c_uint32),
        ("config1", c_uint64),
        ("config2", c_uint64),
        ("branches_and_user_stack", c_uint32 * 5),
        ("clockid", c_uint32),
        ("sample_regs_intr", c_uint64),
    )


class CounterValue(NamedTuple):
    value: int
    enabled: int
    running: int


class PerfEvent(Descriptor):
    """An event on one CPU, or with `cpu=-1` of one task. `fields` are of `perf_event_attr`."""

    def __init__(
        self,
        event_type: int,
        config: int,
        *,
        cpu: int,
        pid: int = -1,
        flags: Iterable[str] = (),
        leader: PerfEvent | None = None,
        **fields: int,
    ) -> None:
        attributes = Attributes(
            type=event_type,
            size=ctypes.sizeof(Attributes),
            config=config,
            read_format=_READ_FORMAT,
            flags=sum(1 << _FLAG_BITS[flag] for flag in set(flags)),
            clockid=time.CLOCK_MONOTONIC,
            **fields,
        )
        arguments = map(c_long, (pid, cpu, leader.fd if leader else -1, _CLOSE_ON_EXEC))
        fd = libc.syscall(c_long(_SYSCALL[os.uname().machine]), byref(attributes), *arguments)
        super().__init__(check_libc_result(fd))

    def read(self) -> CounterValue | None:
        """Return None for a pinned event that could not be scheduled on the PMU."""
        data = os.read(self.fd, _READING.size)
        return CounterValue(*_READING.unpack(data)) if data else None

    def set_period(self, period: int) -> None:
        fcntl.ioctl(self.fd, _SET_PERIOD, struct.pack("Q", period))


class Ring:
    """An event's ring buffer. It is unmapped when the object is freed."""

    def __init__(self, event: PerfEvent, size: int) -> None:
        """`size` is a power of two."""
        self.size = max(size, mmap.PAGESIZE)
        memory = event.map_memory(mmap.PAGESIZE + self.size)
        self._control, self._data = memory[: mmap.PAGESIZE].cast("Q"), memory[mmap.PAGESIZE :]

    def drain(self) -> bytes:
        """Return the records that have been written since the last call."""
        with _BARRIER:
            head, tail = self._control[_DATA_HEAD], self._control[_DATA_TAIL]
        if head == tail:
            return b""
        start = tail % self.size
        end = start + head - tail
        with _BARRIER:
            data = b"".join((self._data[start:end], self._data[: max(end - self.size, 0)]))
        with _BARRIER:
            self._control[_DATA_TAIL] = head
        return data


def find_record_offsets(data: bytes) -> list[int]:
    """Return the index of the 64-bit word at which each record begins."""
    sizes = memoryview(data).cast("H")[3::4]
    offsets, offset, end = [], 0, len(sizes)
    while offset < end:
        offsets.append(offset)
        offset += sizes[offset] >> 3
    return offsets
