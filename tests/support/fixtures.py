"""Fixtures for host and guest tests."""

from contextlib import ExitStack

import pytest


@pytest.fixture
def keep():
    """Return a function that enters a context manager and exits it at teardown."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def load(keep):
    from . import targets

    return lambda *arguments, **options: keep(targets.load(*arguments, **options))


@pytest.fixture
def watch(keep, monkeypatch):
    """Return a function that starts an engine with no attach delay for new programs."""
    from bpfstat.collectors.probes import lifecycle

    from .watching import Watch

    monkeypatch.setattr(lifecycle, "SETTLING_SECONDS", 0)
    return lambda *arguments, **options: keep(Watch(*arguments, **options))


@pytest.fixture
def serve(keep):
    from .daemon import Daemon

    return lambda *arguments, **options: keep(Daemon(*arguments, **options))


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    from .web import make_certificates

    return make_certificates(tmp_path_factory.mktemp("pki"))
