"""`make soak` runs the fault injection tests with many more iterations."""

import os
from pathlib import Path

import pytest

# A file, because guests see the checkout but not the host's environment variables.
FLAG = Path(__file__).parents[2] / "build/soak"

extended_timeout = pytest.mark.timeout(7200 if FLAG.exists() else 300)


def iter_rounds(default_count, soak_count):
    return range(soak_count if FLAG.exists() else default_count)


def count_descriptors(pid="self"):
    return len(os.listdir(f"/proc/{pid}/fd"))
