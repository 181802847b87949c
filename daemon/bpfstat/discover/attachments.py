"""Finds each program's owner and attach points, under a CPU rate limit."""

import logging
import time
from collections.abc import Callable, Collection, Iterable
from functools import cache, partial
from itertools import chain

from bpfskel.closing import Closing

from ..model.program import Program
from ..text import sanitize_label, truncate_list
from .finders import PERF_EVENT, Finding, LabelKind, Programs, cgroups, devices, links
from .finders.pins import PinFinder
from .finders.processes import ProcessFinder
from .finders.tail_calls import TailCallFinder
from .iterators import ProgramIterator
from .search import SHARE, LikeliestFirstSearch, Search

log = logging.getLogger(__name__)

_CHECK_SECONDS = 3.0  # minimum interval between checks for changes
_MAX_CHECK_SECONDS = 60.0
_LOAD_SECONDS = 4.0  # CPU time, exempt once from the rate limit, to load a program on a slow host

_Callers = tuple[int, ...]
SearchTask = Callable[[Programs, float], None]


class Attachments(Closing):
    """A label that is not found is empty, and a failed search keeps the previous labels."""

    def __init__(self, iterator: ProgramIterator | None) -> None:
        self._iterator, self._find_labels = iterator, True
        self._tail_call_finder = TailCallFinder(iterator)
        self._process_finder, self._pin_finder = ProcessFinder(iterator), PinFinder()
        self._tail_calls = Search(self._tail_call_finder, period_seconds=5)
        self._extensions = Search(links.find_attachments, period_seconds=60, types={"ext"})
        self._owner_searches = [
            LikeliestFirstSearch(self._process_finder, period_seconds=300),
            Search(self._pin_finder, period_seconds=300, exempt_seconds=_LOAD_SECONDS),
        ]
        label_searches = {
            "links": Search(links.find_attachments, period_seconds=60, types=links.TYPES),
            "processes": self._owner_searches[0],
            "pins": self._owner_searches[1],
            "devices": Search(devices.find_attachments, period_seconds=60, types=devices.TYPES),
            "cgroups": Search(cgroups.find_attachments, period_seconds=300, types=cgroups.TYPES),
        }
        self._by_name = {"tail_calls": self._tail_calls, "extensions": self._extensions}
        self._by_name |= label_searches
        self._label_searches, self._searches = label_searches.values(), self._by_name.values()
        self._reference_counts: dict[int, int] = {}
        self._next_check_at = 0.0
        self.revision = 0  # incremented whenever a label may have changed
        # Labels are read for each snapshot, and hundreds of programs can share their callers.
        self.get_labels = cache(self._build_labels)
        self.get_callers = cache(self._collect_callers)
        self._cached_level = cache(self._build_level)

    def close(self) -> None:
        self._reset_searches(self._searches)
        self._tail_call_finder.close()
        self._pin_finder.close()

    @property
    def find_labels(self) -> bool:
        """While this is false, only the callers of programs are searched for."""
        return self._find_labels

    @find_labels.setter
    def find_labels(self, enabled: bool) -> None:
        if self._find_labels and not enabled:
            self._reset_searches(self._label_searches)
        self._find_labels = enabled

    def track(self, added: Collection[Program], removed: Collection[Program]) -> None:
        self._tail_call_finder.prepare(added)
        for search in self._searches:
            search.track(added, removed)
        if removed:
            self._clear_caches()

    @property
    def tasks(self) -> dict[str, SearchTask]:
        """The searches by name. Each runs only if it is due, for at most `max_seconds`."""
        tasks: dict[str, SearchTask] = {"owner_changes": self._check_for_changes}
        return tasks | {name: partial(self._run_search, s) for name, s in self._by_name.items()}

    def get_attach_points(self, program_id: int) -> set[str] | None:
        """Return a program's direct attach points, or None if they are unknown.

        Without a link, only a process's perf events show where a tracing program is attached.
        """
        direct, callers = self._cached_level((program_id,))
        kinds = {finding.kind for finding in self._get_findings(program_id)}
        is_detached = LabelKind.OWNER in kinds and LabelKind.LINK not in kinds
        return direct if direct or callers or is_detached else None

    def get_owner(self, program_id: int) -> str | None:
        """Return None until processes and pins have been searched for the program."""
        is_known = all(program_id in search.results for search in self._owner_searches)
        return self.get_labels(program_id)[0] if is_known else None

    def get_holder(self, program_id: int) -> int:
        """Return the pid of the process that holds a program, or 0."""
        return max((f.pid for f in self._get_findings(program_id)), default=0)

    def get_replaced_programs(self) -> set[int]:
        """Return the programs whose main function an extension has replaced."""
        findings = chain.from_iterable(self._extensions.results.values())
        return {caller for f in findings if f.replaces_main for caller in f.callers}

    def is_uprobe(self, program_id: int) -> bool:
        findings = self._get_findings(program_id)
        return any(f.text.startswith(("uprobe:", "uretprobe:")) for f in findings)

    def is_tail_called(self, program_id: int) -> bool | None:
        """Return None until the program arrays have been read."""
        findings = self._tail_calls.results.get(program_id)
        return None if findings is None else bool(findings)

    def _run_search(self, search: Search, programs: Programs, max_seconds: float) -> None:
        is_needed = self._find_labels or search not in self._label_searches
        if is_needed and search.run_pending(programs, max_seconds):
            self._clear_caches()

    def _check_for_changes(self, programs: Programs, _max_seconds: float) -> None:
        """Reschedule programs that their owner has closed, or whose reference count has changed.

        The check is much cheaper than a search, so an idle host is rarely searched.
        """
        if not self._find_labels or time.monotonic() < self._next_check_at:
            return
        started_at = time.thread_time()
        try:
            counts = self._iterator.read_reference_counts() if self._iterator else {}
            changed = self._process_finder.find_released(programs)
        except OSError as error:
            log.debug("a check for new owners failed: %s", str(error))
        else:
            for program in programs.values():
                if program.probe_target_id in counts:
                    counts[program.probe_target_id] -= 1
            previous, self._reference_counts = self._reference_counts, counts
            changed |= {i for i, _ in counts.items() - previous.items() if i in previous}
            for search in self._searches:
                search.search_again(changed)
        delay = min((time.thread_time() - started_at) / SHARE, _MAX_CHECK_SECONDS)
        self._next_check_at = time.monotonic() + max(_CHECK_SECONDS, delay)

    def _build_labels(self, program_id: int) -> tuple[str, str]:
        """Return the owner and the attach points, which for a callee include its callers'."""
        points = self._list_attach_points(program_id)
        points += sorted({f.text for f in self._get_findings(program_id) if f.callers})
        owner = self._resolve_owner(program_id)
        return sanitize_label(owner), sanitize_label(",".join(truncate_list(points)))

    def _resolve_owner(self, program_id: int) -> str:
        """Prefer the nearest process along the chain of callers, and then the outermost pin."""
        pin_path, seen, level = "", set[int](), {program_id}
        while level:
            seen |= level
            findings = [f for member in level for f in self._get_findings(member)]
            if names := [f.text for f in findings if f.kind is LabelKind.OWNER]:
                return min(names)
            pin_path = min((f.text for f in findings if f.kind is LabelKind.PIN), default=pin_path)
            level = {caller for f in findings for caller in f.callers} - seen
        # Until the process search has covered the program, a process may still be its owner.
        return pin_path if program_id in self._owner_searches[0].results else ""

    def _list_attach_points(self, program_id: int) -> list[str]:
        """Return the program's own attach points, then its callers', then their callers'."""
        points: list[str] = []
        seen: set[_Callers] = set()
        groups: set[_Callers] = {(program_id,)}
        while groups:
            seen |= groups
            levels = [self._cached_level(group) for group in groups]
            points += sorted(set().union(*(texts for texts, _ in levels)))
            groups = set().union(*(callers for _, callers in levels)) - seen
        return list(dict.fromkeys(points))

    def _build_level(self, program_ids: _Callers) -> tuple[set[str], set[_Callers]]:
        """Return the direct attach points of `program_ids`, and their groups of callers."""
        findings = [f for program_id in program_ids for f in self._get_findings(program_id)]
        direct = {f.text for f in findings if f.kind is LabelKind.ATTACHED and not f.callers}
        if any(text.startswith(f"{PERF_EVENT}:") for text in direct):
            direct.discard(PERF_EVENT)
        return direct, {f.callers for f in findings if f.callers}

    def _collect_callers(self, program_id: int) -> frozenset[int]:
        return frozenset(caller for f in self._get_findings(program_id) for caller in f.callers)

    def _get_findings(self, program_id: int) -> list[Finding]:
        return [f for search in self._searches for f in search.results.get(program_id, ())]

    def _reset_searches(self, searches: Iterable[Search]) -> None:
        for search in searches:
            search.reset()
        self._clear_caches()

    def _clear_caches(self) -> None:
        self.revision += 1
        self.get_labels.cache_clear()
        self.get_callers.cache_clear()
        self._cached_level.cache_clear()
