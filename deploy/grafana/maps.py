"""The fleet dashboard's panels of maps."""

from .parts import Column, build_graph_panel, build_table_panel
from .queries import select_series

_NOMINAL = "Before Linux 6.4 a map's memory is computed from its capacity."


def build_panels() -> list:
    memory = f"sum by (map_name, map_type) ({select_series('map_memory_bytes')})"
    fill = f"max by (map_name, map_type) ({select_series('map_fill_ratio')})"
    not_lru = select_series("map_fill_ratio", 'map_type!~"lru_.*"')
    return [
        build_table_panel(
            "Maps by memory",
            f"Memory is summed over hosts, and the fill ratio is the maximum. {_NOMINAL}",
            [Column("Memory", memory, "bytes"), Column("Fill", fill, "percentunit")],
        ).span(24),
        build_graph_panel(
            "Memory by owner",
            f"The ten with most memory in maps and programs, summed over hosts. {_NOMINAL}",
            "bytes",
            {"{{owner}}": f"topk(10, sum by (owner) ({select_series('owner_memory_bytes')}))"},
        ),
        build_graph_panel(
            "Fullest maps",
            "The ten fullest on any host. LRU maps are excluded, because a full one is normal.",
            "percentunit",
            {"{{map_name}}": f"topk(10, max by (map_name) ({not_lru}))"},
            "No map has an entry count",
        ),
    ]
