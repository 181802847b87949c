"""On the host, this plugin starts the guests and reports their tests as its own."""

import itertools
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from .batch import Batch
from .environments import get_environment
from .guests import GUESTS
from .machine import get_search_path

_CORE_COUNT = 2  # Each guest takes one core, and so do the tests in this process.
_MIN_TESTS_TO_SPLIT = 100
_BATCH = pytest.StashKey[Batch]()
_HOST_IDLE = pytest.StashKey[threading.Event]()


def get_guest_name(item):
    return item.callspec.params["_in_guest"] if get_environment(item) == "guest" else None


def _get_phase(item):
    """Return the sort key of `item`. The guests are already running during phases 0 and 1."""
    if item.get_closest_marker("exclusive"):
        return 3
    return {"unit": 0, "host": 1, "guest": 2}[get_environment(item)]


def _group_guest_items(items):
    """Return the tests of each boot. A single guest with many tests boots once for each core."""
    guest_items = filter(get_guest_name, items)
    groups = [list(group) for _, group in itertools.groupby(guest_items, get_guest_name)]
    if len(groups) == 1 and len(groups[0]) >= _MIN_TESTS_TO_SPLIT:
        return list(itertools.batched(groups[0], -(-len(groups[0]) // _CORE_COUNT), strict=False))
    return groups


def pytest_configure(config):
    config.stash[_HOST_IDLE] = threading.Event()
    os.environ["PATH"] = get_search_path()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    selected = [None, *(config.getoption("guest") or GUESTS)]
    config.hook.pytest_deselected(
        items=[item for item in items if get_guest_name(item) not in selected]
    )
    items[:] = [item for item in items if get_guest_name(item) in selected]
    items.sort(key=lambda item: (_get_phase(item), selected.index(get_guest_name(item))))


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop(session):
    collection_failed = (
        session.testsfailed and not session.config.option.continue_on_collection_errors
    )
    if collection_failed or session.config.option.collectonly:
        return (yield)
    batches = []
    for items in _group_guest_items(session.items):
        batches.append(Batch(GUESTS[get_guest_name(items[0])], items))
        for item in items:
            item.stash[_BATCH] = batches[-1]
            item.add_marker(pytest.mark.timeout(0), append=False)  # The guest enforces the limit.
    host_idle = session.config.stash[_HOST_IDLE]
    with ThreadPoolExecutor(_CORE_COUNT) as pool:
        pool.submit(host_idle.wait)  # This reserves a worker's core for the unit and host tests.
        for batch in batches:
            pool.submit(batch.run)
        try:
            return (yield)
        finally:
            host_idle.set()
            for batch in batches:
                batch.cancel()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item):
    if _BATCH not in item.stash:
        return None
    item.config.stash[_HOST_IDLE].set()
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in item.stash[_BATCH].wait_for_reports(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True
