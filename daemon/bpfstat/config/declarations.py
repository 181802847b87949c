"""Annotations that declare a dataclass field as a flag, a YAML key and a wire field.

A field without `Option` cannot be set by users, and one without `WireField` not by clients.
"""

from argparse import Namespace
from collections.abc import Callable, Iterator, Mapping
from copy import replace
from dataclasses import dataclass, field
from typing import Any, get_args, get_type_hints

from .node import ConfigNode


@dataclass(frozen=True)
class Option:
    """A YAML key and, if it has `help`, a flag."""

    help: str = ""
    default_text: str = ""  # for the help
    arguments: Mapping[str, Any] = field(default_factory=dict)  # for `add_argument`
    read: Callable[[ConfigNode], Any] | None = None  # default: derived from `arguments`
    key: str = ""  # default: the field's name
    flags: tuple[str, ...] = ()  # default: derived from `key`

    def read_value(self, node: ConfigNode) -> Any:
        if self.read:
            return self.read(node)
        if "choices" in self.arguments:
            return node.as_choice(self.arguments["choices"])
        if self.arguments.get("action") == "store_true":
            return node.as_boolean()
        return node.parse(self.arguments.get("type", str))


@dataclass(frozen=True)
class WireField:
    """A value that a client may send. The daemon checks `type`, and then calls `decode`."""

    type: Any
    default: Any
    decode: Callable[[Any], Any] = lambda value: value  # enforces the client limit
    encode: Callable[[Any], Any] = lambda value: value
    name: str = ""  # default: the field's name


def get_options(*classes: type) -> dict[str, Option]:
    """Return the options by name: the key with _ for its dot, which is also the flag's `dest`."""
    options = {}
    for field_name, option in _iter_annotations(Option, *classes):
        key = option.key or field_name
        flags = option.flags or (f"--{key.replace('_', '-')}",)
        options[key.replace(".", "_")] = replace(option, key=key, flags=flags)
    return options


def get_wire_fields(config_class: type) -> dict[str, tuple[str, WireField]]:
    """Return each wire field by its name, with the name of the dataclass field."""
    annotations = _iter_annotations(WireField, config_class)
    return {wire.name or field_name: (field_name, wire) for field_name, wire in annotations}


def read_options(
    options: Mapping[str, Option], args: Namespace, file_nodes: Mapping[str, ConfigNode]
) -> dict[str, Any]:
    """Return the given values by name. A flag overrides the file's value, which must be valid."""
    values = {}
    for name, option in options.items():
        if option.key in file_nodes:
            values[name] = option.read_value(file_nodes[option.key])
        if (flag_value := getattr(args, name, None)) is not None:
            values[name] = option.read_value(_make_flag_node(flag_value))
    return values


def _iter_annotations[T](annotation_type: type[T], *classes: type) -> Iterator[tuple[str, T]]:
    for config_class in classes:
        for name, hint in get_type_hints(config_class, include_extras=True).items():
            yield from ((name, arg) for arg in get_args(hint) if isinstance(arg, annotation_type))


def _make_flag_node(value: object) -> ConfigNode:
    # An empty value is a mistake, such as an unset shell variable, and must not count as absent.
    if value == "":
        raise ConfigNode("").make_error("a flag has an empty value; give it one or leave it out")
    return ConfigNode([*map(_make_flag_node, value)] if isinstance(value, list) else str(value))
