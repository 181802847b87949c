"""The daemon's CPU time and memory for thousands of maps on this host."""

import itertools
import subprocess
import time
from contextlib import ExitStack

from bpfstat.discover import access
from tests.support.daemon import Daemon
from tests.support.maps import NO_PREALLOC, OwnedMap
from tests.support.watching import Watch

from .report import print_heading, print_result
from .scale import SCRAPE_SECONDS, measure_cpu_and_memory, measure_median_ms

MAP_COUNT = 5000
TYPES_AND_FLAGS = (
    ("hash", 0),
    ("array", 0),
    ("lru_hash", 0),
    ("hash", NO_PREALLOC),
    ("percpu_array", 0),
)

if __name__ == "__main__":
    access.raise_limits()
    print_heading(
        f"{MAP_COUNT:,} maps, of which 250 keep changing, scraped every {SCRAPE_SECONDS} s"
    )
    with ExitStack() as stack:
        maps = [
            stack.enter_context(OwnedMap(map_type, 256, f"map_{index}", flags, key=4))
            for index, (map_type, flags) in zip(range(MAP_COUNT), itertools.cycle(TYPES_AND_FLAGS))
        ]
        changing_maps, keys = maps[0:625:5] + maps[3:625:5], itertools.count()

        def insert_key():
            key = next(keys)
            for bpf_map in changing_maps:
                bpf_map.insert([key])

        def measure_daemon(*flags):
            with Daemon(*flags) as daemon:
                return measure_cpu_and_memory(daemon, insert_key)

        (cpu_percent, memory), (base_percent, base_memory) = (
            measure_daemon(),
            measure_daemon("--max-maps", 0),
        )
        print_result("Additional CPU", cpu_percent - base_percent, "%", at_most=0.3)
        print_result("Additional memory", memory - base_memory, "MiB")

        with Watch(all_programs=False, maps=True) as engine:
            started_at = time.perf_counter()
            engine.collect()
            first_ms = (time.perf_counter() - started_at) * 1000
            bpfstat_ms = measure_median_ms(
                lambda: (insert_key(), engine.collect(), engine.take_snapshot())
            )
            bpfstat_ms -= measure_median_ms(insert_key)
        command = ["bpftool", "-j", "map", "show"]
        bpftool_ms = measure_median_ms(
            lambda: subprocess.run(command, stdout=subprocess.DEVNULL, check=True)
        )
        note = f"{bpfstat_ms:.1f} vs. {bpftool_ms:.1f} ms"
        print_result(
            "One collection vs. bpftool", bpfstat_ms / bpftool_ms, "x", at_most=0.5, note=note
        )
        print_result("First collection, with names and holders", first_ms, "ms")
