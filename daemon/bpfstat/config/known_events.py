"""Lists perf's generic events. The numbers are from linux/perf_event.h."""

from collections.abc import Iterator
from functools import cache
from itertools import product

from ..errors import UserError
from .event import Encoding, Event, EventSource

HARDWARE, SOFTWARE, TRACEPOINT, HW_CACHE, RAW = range(5)

NON_COUNTING = {"dummy": 9, "bpf-output": 10}
COUNTS_NOTHING = "it counts nothing; leave it out"
TOP_DOWN = "top-down events are too slow to read on each run; use cycles and instructions"

# In each list of spellings, the first is the label.
_HARDWARE = {
    0: "cycles cpu-cycles",
    1: "instructions",
    2: "cache-references",
    3: "cache-misses",
    4: "branches branch-instructions",
    5: "branch-misses",
    6: "bus-cycles",
    7: "stalled-cycles-frontend idle-cycles-frontend",
    8: "stalled-cycles-backend idle-cycles-backend",
    9: "ref-cycles",
}
_SOFTWARE = {
    0: "cpu-clock",
    1: "task-clock",
    2: "page-faults faults",
    3: "context-switches cs",
    4: "cpu-migrations migrations",
    5: "minor-faults",
    6: "major-faults",
    7: "alignment-faults",
    8: "emulation-faults",
    11: "cgroup-switches",
}
_SOURCES = {0: EventSource.CLOCK, 1: EventSource.CLOCK, 3: EventSource.SWITCHES}

_LOAD, _STORE, _PREFETCH = range(3)
_OPERATIONS = {
    _LOAD: "loads load read",
    _STORE: "stores store write",
    _PREFETCH: "prefetches prefetch speculative-read speculative-load",
}
_RESULTS = {0: "refs reference ops access", 1: "misses miss"}
_CACHES = {
    0: ("L1-dcache l1-d l1d l1-data", (_LOAD, _STORE, _PREFETCH)),
    1: ("L1-icache l1-i l1i l1-instruction", (_LOAD, _PREFETCH)),
    2: ("LLC l2", (_LOAD, _STORE, _PREFETCH)),
    3: ("dTLB d-tlb data-tlb", (_LOAD, _STORE, _PREFETCH)),
    4: ("iTLB i-tlb instruction-tlb", (_LOAD,)),
    5: ("branch bpu btb bpc", (_LOAD,)),
    6: ("node", (_LOAD, _STORE, _PREFETCH)),
}
_BPFTOOL = {
    "l1d_loads": "l1-dcache-loads",
    "llc_misses": "llc-load-misses",
    "itlb_misses": "itlb-load-misses",
    "dtlb_misses": "dtlb-load-misses",
}


def find_event(name: str) -> Event | None:
    """Return the generic event of this name, in any letter case. The caller sets its `name`."""
    name = name.lower()
    name = _BPFTOOL.get(name, name)
    if name in NON_COUNTING:
        raise UserError(COUNTS_NOTHING)
    if name in ("duration_time", "user_time", "system_time"):
        raise UserError("it times a command, not a BPF program; use task-clock")
    if name in ("mem-loads", "mem-stores"):
        raise UserError("it works only in precise sampling; use L1-dcache-loads or -stores")
    if name == "slots" or name.startswith("topdown"):
        raise UserError(TOP_DOWN)
    return _build_plain_events().get(name) or _build_cache_events().get(name)


def get_event_label(event_type: int, config: int) -> str:
    """Return the name of a generic event, or else its type and config."""
    spellings = {HARDWARE: _HARDWARE, SOFTWARE: _SOFTWARE}.get(event_type, {}).get(config)
    return spellings.split()[0] if spellings else f"{event_type}/{config:#x}"


def list_event_names() -> list[str]:
    """Return the names to suggest for a misspelt event."""
    return [
        *_build_plain_events(),
        *(event.label for event in _build_cache_events().values()),
        *_BPFTOOL,
    ]


@cache
def _build_plain_events() -> dict[str, Event]:
    events = {"runs": Event("", "runs", EventSource.RUNS)}
    for event_type, table in (HARDWARE, _HARDWARE), (SOFTWARE, _SOFTWARE):
        for config, text in table.items():
            spellings = text.split()
            source = (
                _SOURCES.get(config, EventSource.COUNTER)
                if event_type == SOFTWARE
                else EventSource.COUNTER
            )
            encodings = (Encoding(event_type, config),)
            event = Event("", spellings[0], source, encodings, multiplexes=event_type == HARDWARE)
            events |= dict.fromkeys(spellings, event)
    return events


@cache
def _build_cache_events() -> dict[str, Event]:
    events: dict[str, Event] = {}
    for level, (caches, operations) in _CACHES.items():
        for operation, is_miss in product(operations, _RESULTS):
            plural, singular, *_ = _OPERATIONS[operation].split()
            label = f"{caches.split()[0]}-{f'{singular}-misses' if is_miss else plural}"
            encoding = Encoding(HW_CACHE, level | operation << 8 | is_miss << 16)
            event = Event("", label, encodings=(encoding,), multiplexes=True)
            events |= dict.fromkeys(_iter_cache_spellings(caches, operation, is_miss), event)
    return events


def _iter_cache_spellings(caches: str, operation: int, is_miss: int) -> Iterator[str]:
    """Yield each alias. Operation and result come in either order, and may be left out."""
    operations = _OPERATIONS[operation].split() + [""] * (operation == _LOAD)
    results = _RESULTS[is_miss].split() + [""] * (not is_miss)
    for level, operation_name, result in product(caches.lower().split(), operations, results):
        yield "-".join(filter(None, (level, operation_name, result)))
        yield "-".join(filter(None, (level, result, operation_name)))
