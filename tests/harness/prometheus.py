"""Debian's Prometheus is only unpacked, because installing it would start a server."""

from . import debian
from .cache import CACHE, ensure_cached

BIN_DIRECTORY = CACHE / "prometheus/usr/bin"  # on the PATH of tests


def download_binaries():
    """Put `prometheus` and `promtool` in BIN_DIRECTORY, unless they are there."""
    ensure_cached(
        "prometheus",
        lambda work_directory: debian.unpack_packages(
            work_directory, "bookworm", "amd64", ["prometheus"]
        ),
    )
