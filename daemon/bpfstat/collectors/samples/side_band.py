"""Parses the perf records that report new cgroups, and code that the kernel generates."""

import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

from bpfskel import perf

FLAGS = frozenset({"ksymbol", "cgroup"})
KINDS = (perf.RECORD_LOST, perf.RECORD_KSYMBOL, perf.RECORD_CGROUP)

_CGROUP, _KSYMBOL = struct.Struct("8xQ"), struct.Struct("8xQI2xH")
_TIME_FROM_END = slice(-16, -8)  # Each record ends with its task, time and CPU.
_UNREGISTER = 1


class KernelCode(NamedTuple):
    name: str
    start: int
    end: int
    is_freed: bool = False


class SideBand(NamedTuple):
    cgroups: dict[int, str]  # the paths of new cgroups, by id
    code: list[KernelCode]  # in chronological order
    is_complete: bool  # False if a full ring has dropped records


def parse_records(records: Iterable[bytes]) -> SideBand:
    cgroups, code, is_complete = {}, [], True
    for record in sorted(records, key=lambda data: int.from_bytes(data[_TIME_FROM_END], "little")):
        if record[0] == perf.RECORD_CGROUP:
            cgroups[_CGROUP.unpack_from(record)[0]] = _decode_string(record[_CGROUP.size :])
        elif record[0] == perf.RECORD_KSYMBOL:
            start, size, flags = _KSYMBOL.unpack_from(record)
            name = _decode_string(record[_KSYMBOL.size :])
            code.append(KernelCode(name, start, start + size, bool(flags & _UNREGISTER)))
        else:
            is_complete = False
    return SideBand(cgroups, code, is_complete)


def _decode_string(data: bytes) -> str:
    return os.fsdecode(data.partition(b"\0")[0])
