"""The cost of reading a large map's entry count, compared with iterating over the map."""

import time

from tests.support.maps import MapReader, OwnedMap

from .report import print_heading, print_result

ENTRY_COUNT = 1_000_000


def measure_cpu_ms(action):
    started_at = time.thread_time()
    action()
    return (time.thread_time() - started_at) * 1000


if __name__ == "__main__":
    print_heading(f"The entry count of a hash map of {ENTRY_COUNT:,} entries")
    with OwnedMap("hash", ENTRY_COUNT) as hash_map, MapReader() as reader:
        hash_map.fill(ENTRY_COUNT)
        assert reader.get_rows()[hash_map.id].entries == hash_map.count_by_batches() == ENTRY_COUNT
        refresh_ms = min(measure_cpu_ms(lambda: reader.catalog.refresh({}, str)) for _ in range(5))
        iteration_ms = measure_cpu_ms(hash_map.count_by_batches)
    note = f"{refresh_ms:.2f} vs. {iteration_ms:.0f} ms"
    print_result(
        "one reading vs. batch iteration", refresh_ms / iteration_ms, "x", at_most=0.01, note=note
    )
