"""Parses the texts that a client sends, and enforces the limits on clients."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta

from ..errors import UserError
from . import cgroups, known_events
from .event import GROUP_FLAGS, Event, Group
from .events import parse_events
from .filters import Filter, parse_filter
from .selectors import Selector, SelectorKind, parse_selectors

MAX_EVENTS, MAX_FILTERS = 24, 1
MAX_SELECTORS, MAX_PATTERNS, MAX_TEXT_LENGTH = 4096, 256, 512  # Ids are not patterns.
MAX_PROGRAMS, MAX_STACKS = 20_000, 50_000

Count = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(ge=0)]
FilterName = Annotated[str, Meta(pattern=r"\A[a-z]{1,16}\Z")]
ScalePair = tuple[Annotated[int, Meta(ge=1, le=10**15)], Annotated[int, Meta(ge=0, le=10**15)]]


def decode_selectors(texts: Sequence[str]) -> tuple[Selector, ...]:
    _check_lengths(texts)
    selectors = parse_selectors(texts)
    pattern_count = sum(selector.kind is not SelectorKind.ID for selector in selectors)
    if len(selectors) > MAX_SELECTORS or pattern_count > MAX_PATTERNS:
        raise UserError(
            f"a client has at most {MAX_SELECTORS} selectors, and {MAX_PATTERNS} that are not "
            "ids; use a glob"
        )
    if any(selector.pin for selector in selectors):
        raise UserError("the daemon opens no path for a client; replace pinned: with an id or name")
    return selectors


def decode_events(texts: Sequence[str]) -> tuple[Group, ...]:
    _check_lengths(texts)
    groups = parse_events(texts) if texts else ()
    if sum(map(len, groups)) > MAX_EVENTS:
        raise UserError(f"a client has at most {MAX_EVENTS} events; ask for fewer")
    for event in (event for group in groups for event in group):
        if any(encoding.type == known_events.TRACEPOINT for encoding in event.encodings):
            raise UserError(f"the tracepoint {event.name} would slow the whole host; run as root")
        if event.flags & GROUP_FLAGS:
            raise UserError("the modifiers D and e take counters from others; leave them out")
        if _has_conflicting_label(event):
            raise UserError(f"{event.label!r} is another event's name; give name= a different one")
    return groups


def decode_filters(texts: Mapping[str, str]) -> dict[str, Filter]:
    if len(texts) > MAX_FILTERS:
        raise UserError(f"a client has at most {MAX_FILTERS} filter; join them with commas")
    return {name: parse_filter(text, cgroups.parse_listed_cgroup) for name, text in texts.items()}


def _check_lengths(texts: Sequence[str]) -> None:
    if any(len(text) > MAX_TEXT_LENGTH for text in texts):
        raise UserError(
            f"a selector or event group has over {MAX_TEXT_LENGTH} characters; shorten it"
        )


def _has_conflicting_label(event: Event) -> bool:
    """An engine identifies events by label, so a conflict would deny others the real event."""
    if "name" not in event.entry:
        return False
    try:
        return parse_events([event.label])[0][0].encodings != event.encodings
    except UserError:
        return False
