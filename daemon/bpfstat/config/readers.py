"""Reads the settings whose values are more than a number, a choice or a boolean."""

import re

from ..errors import UserError
from .event import Group
from .events import parse_events
from .filters import MAX_FILTERS, Filter, parse_filter
from .functions import Function, parse_functions
from .node import ConfigNode
from .ranges import INTERVAL
from .selectors import Selector, parse_selectors


def read_rule(node: ConfigNode) -> tuple[tuple[Selector, ...], tuple[Group, ...] | None]:
    """Return the selectors of an entry of `select`, and its own events if it has any."""
    if not isinstance(node.content, dict):
        return read_selectors(node), None
    fields = node.as_fields(("programs", "events"))
    if "programs" not in fields:
        raise node.make_error("the entry selects nothing; add `programs: SELECTOR` to it")
    selectors = read_selectors(fields["programs"])
    return selectors, read_events(fields["events"]) if "events" in fields else None


def read_selectors(node: ConfigNode) -> tuple[Selector, ...]:
    parsed = (item.parse(lambda text: parse_selectors([text])) for item in node.as_list())
    return tuple(selector for selectors in parsed for selector in selectors)


def read_events(node: ConfigNode) -> tuple[Group, ...]:
    def get_text(item: ConfigNode) -> str:
        # YAML parses an unquoted group as a mapping whose keys have no values.
        if isinstance(item.content, dict) and not any(item.content.values()):
            return f"{{{','.join(item.content)}}}"
        return item.as_text()

    texts = [get_text(item) for item in node.as_list()]
    with node.add_error_location():
        return parse_events(texts)


def read_interval_seconds(node: ConfigNode) -> float:
    try:
        return node.parse(INTERVAL) / 1000
    except UserError as error:
        raise UserError(f"{error}; give milliseconds, without a unit") from None


def read_filters(node: ConfigNode) -> dict[str, Filter]:
    expressions = node.as_mapping()
    if len(expressions) > MAX_FILTERS:
        raise node.make_error(f"there are {len(expressions)} filters; keep at most {MAX_FILTERS}")
    for name, expression in expressions.items():
        if not re.fullmatch(r"[\w.-]{1,64}", name, re.ASCII):
            raise expression.make_error("name the filter with up to 64 letters, digits and _ . -")
    return {name: expression.parse(parse_filter) for name, expression in expressions.items()}


def read_functions(node: ConfigNode) -> tuple[Function, ...]:
    texts = [item.as_text() for item in node.as_list()]
    with node.add_error_location():
        return tuple(map(Function, parse_functions(texts, kernel_only=True)))
