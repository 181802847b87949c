"""A pytest plugin that parametrizes guest tests by guest, and runs them there."""

import pytest

from .environments import CURRENT_GUEST, get_environment
from .guests import ALL, DEFAULT, GUESTS

pytest_plugins = [
    "tests.harness.checks",
    "tests.harness.inside" if CURRENT_GUEST else "tests.harness.outside",
]


def pytest_addoption(parser):
    parser.addoption(
        "--guest",
        action="append",
        choices=GUESTS,
        help="run guest tests in this guest only; may be repeated",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "guests(*names): where to run, or 'all'")
    config.addinivalue_line("markers", "slow: runs in `make test-kernels`, not in `make test`")
    config.addinivalue_line("markers", "further_guest: added to runs outside the default guest")
    config.addinivalue_line("markers", "exclusive: a host test that runs after all guests exit")
    config.addinivalue_line("markers", "uncached_kallsyms: each engine reads /proc/kallsyms")


@pytest.fixture(scope="session")
def guest():
    """Return the name of the guest that the test is running in."""
    return CURRENT_GUEST


@pytest.fixture(autouse=True)
def _in_guest():
    """Give every test a parameter that can hold a guest's name."""


def pytest_generate_tests(metafunc):
    if get_environment(metafunc.definition) != "guest":
        return
    if CURRENT_GUEST:  # The host has already selected the tests for this guest.
        metafunc.parametrize("_in_guest", [CURRENT_GUEST])
        return
    marker = metafunc.definition.get_closest_marker("guests")
    requested = marker.args if marker else [DEFAULT]
    names = dict.fromkeys(name for arg in requested for name in (ALL if arg == "all" else [arg]))
    if not names or names.keys() - GUESTS.keys():
        pytest.fail(f"guests{requested}: choose from all, {', '.join(GUESTS)}", pytrace=False)
    cases = [
        pytest.param(name, marks=[pytest.mark.further_guest] * (name != DEFAULT)) for name in names
    ]
    metafunc.parametrize("_in_guest", cases)
