"""The engine's facade over all discovery on the running kernel."""

from contextlib import ExitStack

from bpfskel.closing import ClosingStack

from .attachments import Attachments
from .catalog import Catalog
from .cgroup_index import CgroupIndex
from .cpu_state import CpuMonitor, CpuState
from .iterators import open_iterator
from .listing import Listing, ProgramLister


class Host(ClosingStack):
    def __init__(self) -> None:
        with ExitStack() as stack:
            # Both are None if the kernel refuses tracing programs.
            iterator, self.kernel = open_iterator(stack)
            self.catalog, self.cgroups = Catalog(iterator), CgroupIndex()
            self.attachments = stack.enter_context(Attachments(iterator))
            self._cpu_monitor = CpuMonitor()
            self._lister = stack.enter_context(ProgramLister(self.catalog))
            self._stack = stack.pop_all()
        self.load_events_fd = self._lister.fd  # readable after a program loads or unloads

    def read_state(self, skipped_cpus: frozenset[int]) -> tuple[Listing, CpuState]:
        """Raises OSError if descriptors or memory run out; the next call loses no change."""
        cpu_state = self._cpu_monitor.read(skipped_cpus)
        return self._lister.list(cpu_state), cpu_state
