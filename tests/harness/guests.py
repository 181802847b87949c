"""The guests that tests can request."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Guest:
    name: str
    kernel: str  # a key of images.SUITES, or a release in bookworm
    arch: str = "amd64"
    root: Path | None = None  # replaces the host's root file system
    # On amd64. This is x86-64-v2, since wider vectors are slow to emulate.
    cpu_model: str = "qemu64,+ssse3,+sse4.1,+sse4.2,+popcnt"
    cpus: int = 2
    offline: int = 0  # the number of CPUs that are offline at boot
    isolcpus: str | None = None
    icount: bool = False  # one instruction takes one nanosecond
    jiffies: bool = False  # the clock advances only at each tick
    systemd: bool = False  # as PID 1; amd64 only
    memory: int = 2048  # MiB
    tap: str | None = None  # the tap device on the host that eth0 is connected to
    optional: bool = False  # the mirror may stop serving its kernel


# Guests start in this order. The longest runs come first, so that both cores finish together.
GUESTS = {
    guest.name: guest
    for guest in (
        Guest("6.12", "6.12", cpus=4, offline=1),
        Guest("arm64", "6.1", arch="arm64", icount=True),
        Guest("6.1", "6.1", systemd=True),
        Guest("icount", "6.12", icount=True, isolcpus="1"),
        Guest("5.10", "5.10"),
        Guest("newest", "newest", optional=True),
        Guest("cpus16", "6.12", cpus=16, icount=True),
        Guest("6.12.122", "6.12.122+deb12", optional=True),
        Guest("jiffies", "6.12", jiffies=True),
    )
}
DEFAULT = "6.12"  # the only guest of `make test`
ALL = [name for name in GUESTS if name not in ("icount", "jiffies", "cpus16")]
