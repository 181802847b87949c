"""All collectors, in the order in which the engine calls them."""

from typing import Any

from .base import Collector
from .event_support import EventSupportCollector
from .functions import FunctionCollector
from .link_misses import LinkMissCollector
from .maps import MapCollector
from .probes.collector import ProbeCollector
from .processes import ProcessCollector
from .samples.collector import SampleCollector
from .statistics.collector import StatisticsCollector

COLLECTORS: list[type[Collector[Any]]] = [
    SampleCollector,
    StatisticsCollector,
    ProbeCollector,  # after the statistics, from which a new probe takes over the counting
    FunctionCollector,
    MapCollector,
    LinkMissCollector,
    ProcessCollector,
    EventSupportCollector,
]
