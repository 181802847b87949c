"""A pytest plugin that fails skipped tests, and tests that leak descriptors or BPF objects."""

import gc
import os
import time
from contextlib import suppress

import pytest

from bpfskel.loaded import ObjectKind, iter_ids

from .environments import CURRENT_GUEST, get_environment

# The kernel frees a program, and then its maps and BTF, after RCU grace periods.
_FREE_TIMEOUT_SECONDS = 10


def list_descriptors():
    descriptions = set()
    for fd in os.listdir("/proc/self/fd"):
        with suppress(FileNotFoundError):  # The listing's own descriptor has closed.
            descriptions.add(f"descriptor {fd} ({os.readlink(f'/proc/self/fd/{fd}')})")
    return descriptions


def list_descriptors_and_bpf_objects():
    return list_descriptors() | {
        f"BPF {kind.value} {object_id}" for kind in ObjectKind for object_id in iter_ids(kind)
    }


@pytest.fixture(autouse=True)
def _check_leaks(request):
    if get_environment(request.node) == "unit":
        yield
        return
    # On the host, other processes load and unload BPF objects.
    list_resources = list_descriptors_and_bpf_objects if CURRENT_GUEST else list_descriptors
    before = list_resources()
    yield
    if list_resources() - before:
        gc.collect()
    deadline = time.monotonic() + (_FREE_TIMEOUT_SECONDS if CURRENT_GUEST else 1)
    while leaked := list_resources() - before:
        if time.monotonic() > deadline:
            pytest.fail(f"The test leaked: {', '.join(sorted(leaked))}", pytrace=False)
        time.sleep(0.05)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        path, line, reason = report.longrepr
        report.outcome = "failed"
        report.longrepr = f"Unexpected skip at {path}:{line}. {reason}"
    return report
