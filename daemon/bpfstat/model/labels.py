"""Merges the label values of several objects into one."""

from collections.abc import Iterable

SEVERAL = "(several)"


def get_common_label(values: Iterable[str]) -> str:
    distinct = set(values) - {""}
    return SEVERAL if len(distinct) > 1 else "".join(distinct)
