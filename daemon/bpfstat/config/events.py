"""Parses perf's `-e` syntax."""

import re
from collections.abc import Iterable

lazy from bpfskel import pfm

from ..errors import UserError
from . import known_events, modifiers, pmus, tracepoints
from .event import GROUP_FLAGS, Encoding, Event, Group
from .pmus import Pmu
from .suggestions import check_length, format_suggestion

MAX_EVENTS = 64

_GROUP_PATTERN = r"\w*\{(?P<members>[^{}]*)\}(?::(?P<letters>\w+))?"
_EVENT_PATTERN = r"(?P<head>[\w.*?!\[\]:-]+)(?:/(?P<terms>[^/]*)/:?(?P<letters>\w*))?"
_RESERVED_LABELS = ("time", "runs", "dropped")
_LABEL_PATTERN = r"[\w.:=,+@-]{1,128}"


def parse_events(texts: Iterable[str]) -> tuple[Group, ...]:
    """Resolve the text of each `-e` to events of this host."""
    host_pmus = pmus.discover_pmus()
    groups: list[Group] = []
    for text in texts:
        check_length(text, "event list")
        for item in _split_list(text):
            for group in _parse_groups(item, host_pmus):
                groups.append(tuple(event._replace(entry=item) for event in group))
            _check_count(sum(map(len, groups)))
    _check_labels(event for group in groups for event in group)
    return tuple(groups)


def _split_list(text: str) -> list[str]:
    """Split at the commas that are outside braces, slashes and quotes."""
    items = [""]
    for token in re.findall(r"\{[^{}]*\}|/[^/]*/|'[^']*'|.", text, re.DOTALL):
        if token == ",":
            items.append("")
        elif token in "{}/'":
            hint = "; groups do not nest" if text.count("{") > 1 and token in "{}" else ""
            raise UserError(f"{token!r} has no partner in {text!r}; add one or remove it{hint}")
        else:
            items[-1] += token
    items = [item.strip() for item in items]
    if not all(items):
        raise UserError(f"the list {text!r} has an empty entry; write it as in cycles,instructions")
    return items


def _parse_groups(item: str, host_pmus: dict[str, Pmu]) -> list[Group]:
    braces = re.fullmatch(_GROUP_PATTERN, item, re.ASCII)
    try:
        if not braces:
            return [(event,) for event in _parse_event(item, "", host_pmus)]
        group: list[Event] = []
        for member in _split_list(braces["members"]):
            group += _parse_event(member, braces["letters"] or "", host_pmus)
            _check_count(len(group))
        return [_move_flags_to_leader(group)]
    except (UserError, OSError) as error:
        raise UserError(f"event {item!r}: {error}") from None


def _check_count(count: int) -> None:
    if count > MAX_EVENTS:
        raise UserError(f"there are more than {MAX_EVENTS} events; ask for fewer")


def _move_flags_to_leader(events: list[Event]) -> Group:
    """Move `pinned` and `exclusive` to the leader, since the kernel refuses them on others."""
    cpu_sets = {frozenset(e.cpus for e in event.encodings) for event in events if event.multiplexes}
    if len(cpu_sets) > 1:
        raise UserError("its events are on different kinds of CPU; make a group for each kind")
    leader_flags = GROUP_FLAGS & frozenset().union(*(event.flags for event in events))
    leader, *others = events
    return (
        leader._replace(flags=leader.flags | leader_flags),
        *(event._replace(flags=event.flags - GROUP_FLAGS) for event in others),
    )


def _parse_event(text: str, group_letters: str, host_pmus: dict[str, Pmu]) -> list[Event]:
    """Return one event, or every tracepoint that a wildcard matches."""
    match = re.fullmatch(_EVENT_PATTERN, text, re.ASCII)
    if not match or not text.isprintable():
        raise UserError("write NAME, NAME:MODIFIERS or PMU/TERMS/, with commas between events")
    head, letters = match["head"], match["letters"]
    if match["terms"] is None:
        head, letters = _split_modifiers(head)
    name, terms = _split_name(_split_list(match["terms"]) if match["terms"] else [])
    if match["terms"] is not None and head in host_pmus:
        events = [_resolve_pmu_event(host_pmus[head], terms)]
    elif terms:
        remedy = format_suggestion(head, host_pmus, f"this host has {', '.join(host_pmus)}")
        raise UserError(f"no PMU is called {head!r}, and an event takes only name=; {remedy}")
    elif ":" in head:
        events = [
            Event(tracepoint, tracepoint, encodings=(Encoding(known_events.TRACEPOINT, config),))
            for tracepoint, config in tracepoints.find_tracepoints(head).items()
        ]
    else:
        events = [_resolve_named_event(head, host_pmus)]
    if any(pmu.is_top_down(e) for pmu in host_pmus.values() for e in events[0].encodings):
        raise UserError(known_events.TOP_DOWN)
    events = [modifiers.apply_modifiers(event, letters + group_letters) for event in events]
    return [e._replace(name=name or e.name or text, label=name or e.label) for e in events]


def _split_modifiers(text: str) -> tuple[str, str]:
    """Split the modifiers off `cycles:k`, but leave `sched:sched_switch` whole."""
    head, colon, tail = text.rpartition(":")
    if text.startswith("mem:"):
        raise UserError("breakpoints are not supported; use a counting event")
    if colon and (set(tail) <= modifiers.LETTERS or ":" in head or known_events.find_event(head)):
        return head, tail
    return text, ""


def _split_name(terms: list[str]) -> tuple[str, list[str]]:
    name, others = "", []
    for term in terms:
        key, _, value = term.partition("=")
        if key.strip() != "name":
            others.append(term)
        elif not re.fullmatch(_LABEL_PATTERN, name := value.strip(" '"), re.ASCII):
            raise UserError("name= takes 1 to 128 letters, digits or any of _.:=,+@-")
        elif name in _RESERVED_LABELS:
            raise UserError(f"bpfstat has a built-in counter called {name!r}; choose another name")
    return name, others


def _resolve_pmu_event(pmu: Pmu, terms: list[str]) -> Event:
    label = f"{pmu.path.name}/{','.join(terms)}/".replace(" ", "")
    encoding = pmu.encode(terms)
    if not terms:
        raise UserError("it names no event; put one between the slashes, as in cpu/event=0x3c/")
    if (
        encoding.type == known_events.SOFTWARE
        and encoding.config in known_events.NON_COUNTING.values()
    ):
        raise UserError(known_events.COUNTS_NOTHING)
    return Event("", label, encodings=(encoding,), multiplexes=pmu.is_core)


def _resolve_named_event(name: str, host_pmus: dict[str, Pmu]) -> Event:
    cores = [pmu for pmu in host_pmus.values() if pmu.is_core]
    event = known_events.find_event(name)
    if event is None and (config := pmus.parse_raw_config(name)) is not None:
        raw = Encoding(known_events.RAW, config)
        event = Event("", f"r{config:x}", encodings=(raw,), multiplexes=True)
    if event:
        if event.multiplexes and cores:
            return event._replace(encodings=tuple(pmu.bind(event.encodings[0]) for pmu in cores))
        return event
    if providers := [pmu for pmu in host_pmus.values() if name.lower() in pmu.aliases]:
        providers = [pmu for pmu in providers if pmu.is_core] or providers[:1]
        encodings = tuple(pmu.encode([name]) for pmu in providers)
        return Event("", name.lower(), encodings=encodings, multiplexes=providers[0].is_core)
    return _resolve_vendor_event(name, host_pmus)


def _resolve_vendor_event(name: str, host_pmus: dict[str, Pmu]) -> Event:
    own_cpus = {pmu.type: pmu.own_cpus for pmu in host_pmus.values()}
    codes = pfm.encode_event(name)
    by_type = {code[0]: Encoding(*code, cpus=own_cpus.get(code[0])) for code in codes}
    if by_type:
        return Event("", name.lower(), encodings=tuple(by_type.values()), multiplexes=True)
    aliases = (alias for pmu in host_pmus.values() for alias in pmu.aliases)
    advice = "`perf list` shows the names"
    if not pfm.is_available():
        advice += ", and the CPU vendor's own need libpfm4 installed"
    names = [*known_events.list_event_names(), *aliases]
    raise UserError(f"no such event; {format_suggestion(name, names, advice)}")


def _check_labels(events: Iterable[Event]) -> None:
    by_label: dict[str, Event] = {}
    for event in events:
        first = by_label.setdefault(event.label, event)
        if _get_definition(first) != _get_definition(event):
            raise UserError(
                f"two different events are called {event.label!r}; give each its own name="
            )


def _get_definition(event: Event) -> object:
    return event.source, event.encodings, modifiers.get_label_suffix(event.flags)
