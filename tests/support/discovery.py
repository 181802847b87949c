"""Runs the program catalog and the label searches without an engine."""

import math
import os
import resource
import time
from contextlib import ExitStack, contextmanager

from bpfskel.closing import Closing
from bpfstat.discover import attachments, search
from bpfstat.discover.attachments import Attachments
from bpfstat.discover.catalog import Catalog
from bpfstat.discover.iterators import open_iterator


def disable_search_limits(monkeypatch):
    """Remove the searches' CPU rate limit, which emulation would exceed immediately."""
    for module in (attachments, search):
        monkeypatch.setattr(module, "SHARE", 1)


class Discovery(Closing):
    def __init__(self):
        self._stack = ExitStack()
        self.iterator, _ = open_iterator(self._stack)
        self.catalog = Catalog(self.iterator)
        self.attachments = self._stack.enter_context(Attachments(self.iterator))

    def close(self):
        self._stack.close()

    def run_pass(self):
        self.attachments.track(*self.catalog.refresh())
        for task in self.attachments.tasks.values():
            task(self.catalog.programs, math.inf)

    def wait_for_labels(self, target, owner, attached_to="", seconds=20):
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            self.run_pass()
            if self.attachments.get_labels(target.id) == (owner, attached_to):
                break
            time.sleep(0.05)
        assert self.attachments.get_labels(target.id) == (owner, attached_to)


@contextmanager
def limit_spare_descriptors(count):
    """Let this process open only `count` more descriptors."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    fds = [os.open("/", os.O_PATH) for _ in range(count + 1)]
    for fd in fds:
        os.close(fd)
    resource.setrlimit(resource.RLIMIT_NOFILE, (fds[-1], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
