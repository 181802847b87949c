"""Resource usage of the daemon's two processes, for the standard `process_*` metrics."""

import os
import resource
from contextlib import suppress
from typing import NamedTuple


class Usage(NamedTuple):
    cpu_seconds: float = 0.0
    virtual_bytes: int | None = None  # The last three fields are None without a free descriptor.
    resident_bytes: int | None = None
    open_fds: int | None = None

    @classmethod
    def read_current_process(cls) -> Usage:
        """`cpu_seconds` includes exited children, so an exporter restart does not reset it."""
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        seconds = sum(usage.ru_utime + usage.ru_stime for usage in usages)
        with suppress(OSError), open("/proc/self/statm", "rb") as statm:
            virtual, resident = (int(n) * resource.getpagesize() for n in statm.read().split()[:2])
            # Exclude the descriptors of `statm` and `listdir`.
            return cls(seconds, virtual, resident, len(os.listdir("/proc/self/fd")) - 2)
        return cls(seconds)
