"""Declares the settings of an engine and of a measurement, with their flags and wire fields."""

from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Annotated, Any, Literal, NamedTuple

from ..cpus import get_isolated_cpus
from . import client_limits as client
from . import readers
from .declarations import Option, WireField, get_options, read_options
from .event import Group
from .events import parse_events
from .filters import Filter
from .functions import Function
from .node import ConfigNode
from .ranges import BUDGET, INTERVAL, make_number_parser
from .scale import NANOSECONDS, Scale
from .selectors import Selector

UNLIMITED = 1.0
DEFAULT_EVENTS = "{cycles,instructions}"

SWITCH = {"action": "store_true"}
_SELECTORS = {"action": "append", "metavar": "SEL"}
_WIRE_BOOLEAN = WireField(bool, False)


@dataclass(frozen=True)
class Settings:
    """What all measurements of one engine share."""

    interval: Annotated[  # seconds
        float,
        Option(
            "how often to read the counters, besides on each scrape",
            "1000",
            {"type": INTERVAL, "metavar": "MS"},
            readers.read_interval_seconds,
            flags=("-I", "--interval"),
        ),
    ] = 1.0
    budget: Annotated[  # a fraction of one CPU
        float,
        Option(
            "the maximum share of any one CPU for optional measuring",
            "1",
            {"type": BUDGET, "metavar": "PERCENT"},
            lambda node: node.parse(BUDGET) / 100,
        ),
    ] = 0.01
    isolated_cpus: Annotated[
        bool, Option("also measure on (and interrupt) isolated and nohz_full CPUs", "", SWITCH)
    ] = False
    sample_counters: Annotated[
        bool, Option("also sample cycles and instructions, with two PMU counters", "", SWITCH)
    ] = False
    sample_rate: float | None = None  # Hz on each CPU, regardless of the budget and the load

    @cached_property
    def skipped_cpus(self) -> frozenset[int]:
        return frozenset() if self.isolated_cpus else get_isolated_cpus()


class Rule(NamedTuple):
    """Probe these programs for these events. The first rule that matches a program applies."""

    selectors: tuple[Selector, ...]
    events: tuple[Group, ...] = ()


@dataclass(frozen=True)
class MeasurementConfig:
    """One client's request. The defaults are the daemon's."""

    # What to measure. `select` and `events` are combined into `rules`.
    rules: Annotated[
        tuple[Rule, ...],
        Option(
            "probe these programs: an id, a name or glob, tag:HEX, type:TYPE, pinned:PATH, "
            "owner:GLOB or all",
            arguments=_SELECTORS,
            read=lambda node: [*map(readers.read_rule, node.as_list())],
            key="select",
            flags=("-b", "--bpf-prog"),
        ),
        Option(
            "what probes count, by perf's names",
            "cycles and instructions",
            {"action": "append", "metavar": "EVENTS"},
            readers.read_events,
            key="events",
            flags=("-e", "--event"),
        ),
        WireField(
            tuple[str, ...],
            (),
            client.decode_selectors,
            lambda rules: tuple(selector.text for rule in rules for selector in rule.selectors),
            name="select",
        ),
        WireField(  # All rules of a command have the same events.
            tuple[str, ...],
            (),
            client.decode_events,
            lambda rules: tuple(group[0].entry for rule in rules[:1] for group in rule.events),
            name="events",
        ),
    ] = ()
    exclude: Annotated[
        tuple[Selector, ...],
        Option("never probe these programs", "", _SELECTORS, readers.read_selectors),
        WireField(tuple[str, ...], (), client.decode_selectors, lambda v: tuple(s.text for s in v)),
    ] = ()
    forbidden: tuple[Selector, ...] = ()  # these keep their rows, but get no probe and no profile
    all_programs: Annotated[bool, _WIRE_BOOLEAN] = True  # unselected programs get rows too
    functions: Annotated[tuple[Function, ...], Option(read=readers.read_functions)] = ()
    maps: Annotated[bool, _WIRE_BOOLEAN] = False  # read their memory and fill; the daemon sets it
    # Probe selected programs as soon as they load, and read them once more when they unload.
    catch_new_programs: Annotated[bool, _WIRE_BOOLEAN] = False
    # Probe programs whose trampoline alone exceeds the budget. Named ones are always probed.
    probe_hot_programs: bool = False
    # It comes from the daemon's socket, so naming a program bypasses neither budget nor delay.
    is_client: bool = False
    dry_run: Annotated[bool, _WIRE_BOOLEAN] = False  # only report which programs could be probed
    # Keep a profile of at most this many stacks. The rules then select programs but probe none.
    profile_stacks: Annotated[
        int, WireField(client.Count, 0, lambda count: min(count, client.MAX_STACKS))
    ] = 0

    # Which runs or calls count.
    filters: Annotated[  # by name
        Mapping[str, Filter],
        Option(read=readers.read_filters),
        WireField(
            dict[client.FilterName, str],
            {},
            client.decode_filters,
            lambda filters: {name: filters[name].text for name in filters},
        ),
    ] = field(default_factory=dict)
    # None means all.
    cpus: Annotated[frozenset[int] | None, WireField(frozenset[client.Count] | None, None)] = None
    pids: tuple[int, ...] = ()  # for functions; empty means all
    function_filter: Filter | None = None

    # How the counters are kept.
    raw: Annotated[
        bool, Option("do not subtract bpfstat's own overhead", "", SWITCH), _WIRE_BOOLEAN
    ] = False
    per_cpu: Annotated[bool, _WIRE_BOOLEAN] = False
    scale: Annotated[  # None disables the histogram
        Scale | None, WireField(client.ScalePair | None, None, lambda pair: pair and Scale(*pair))
    ] = NANOSECONDS
    labels: Annotated[bool, _WIRE_BOOLEAN] = True  # search for owners and attach points
    group_by: Annotated[
        Literal["id", "name"],
        Option("name merges clones and reloads into one series", "id", {"choices": ("id", "name")}),
        WireField(Literal["id", "name"], "id"),
    ] = "id"
    max_programs: Annotated[
        int,
        Option(
            "how many programs or names get their own series; the rest are summed",
            "2000",
            {"type": make_number_parser(1, 1_000_000, int), "metavar": "N"},
        ),
        WireField(client.Count, 2000, lambda count: min(count, client.MAX_PROGRAMS)),
    ] = 2000
    max_maps: Annotated[
        int,
        Option(
            "how many of the largest and fullest maps get series; 0 reads no maps",
            "100",
            {"type": make_number_parser(0, 1_000_000, int), "metavar": "N"},
        ),
        WireField(client.Count, 0),
    ] = 100
    # The seconds for which an unloaded program keeps its row.
    retention: Annotated[float, WireField(client.Seconds, 0.0)] = 120.0

    @property
    def has_totals(self) -> bool:
        """Return whether its snapshots have the totals of hooks, owners and cgroups."""
        return self.all_programs and self.labels and not self.dry_run


def read_request(
    args: Namespace, file_nodes: Mapping[str, ConfigNode] = {}, **overrides: Any
) -> tuple[Settings, MeasurementConfig]:
    """Read the flags and the file, except the `overrides`, which the command sets itself."""
    options = get_options(Settings, MeasurementConfig)
    options = {name: option for name, option in options.items() if name not in overrides}
    values = read_options(options, args, file_nodes) | overrides
    default_events = values.pop("events") if "events" in values else parse_events([DEFAULT_EVENTS])
    rules = tuple(
        Rule(selectors, default_events if events is None else events)
        for selectors, events in values.pop("select", ())
    )
    engine_names = values.keys() & {setting.name for setting in fields(Settings)}
    settings = Settings(**{name: values.pop(name) for name in engine_names})
    return settings, MeasurementConfig(rules, **values)
