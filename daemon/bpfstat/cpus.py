"""Reads the host's CPU lists from sysfs."""

from functools import cache
from pathlib import Path

SYSFS = Path("/sys/devices/system/cpu")


def parse_list(text: str) -> frozenset[int]:
    """Parse a CPU list in the kernel's format, such as `0,2-3`."""
    ranges = (part.partition("-") for part in text.strip().split(",") if part)
    return frozenset(
        cpu for first, _, last in ranges for cpu in range(int(first), int(last or first) + 1)
    )


def get_online_cpus() -> frozenset[int]:
    return parse_list((SYSFS / "online").read_text())


@cache
def get_slot_count() -> int:
    """Return the kernel's nr_cpu_ids, which exceeds the count of CPUs if numbers are sparse."""
    return max(parse_list((SYSFS / "possible").read_text())) + 1


def get_isolated_cpus() -> frozenset[int]:
    """Return the CPUs in isolcpus or nohz_full, which should not be interrupted."""
    # nohz_full is missing on kernels built without it, and reads "(null)" on some that have it.
    paths = (path for path in (SYSFS / "isolated", SYSFS / "nohz_full") if path.exists())
    return frozenset().union(*(parse_list(p.read_text().replace("(null)", "")) for p in paths))
