"""The harness runs tests under Debian's kernels in QEMU, and fetches the tools that they use."""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]


class HarnessError(Exception):
    """A download, a build or a guest failed."""
