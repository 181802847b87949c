"""Memory accounting and entry counting by map type."""

import mmap
from collections.abc import Collection
from functools import cache

from bpfskel import loaded
from bpfskel.loaded import MapInfo
from bpfskel.maps import PERF_EVENT_ARRAY, Map

from ...model.program import Program

HASH_TABLES = {"hash", "percpu_hash", "lru_hash", "lru_percpu_hash", "hash_of_maps"}

_RINGS = {"ringbuf", "user_ringbuf"}
_COUNTED_TYPES = HASH_TABLES | _RINGS | {"lpm_trie", "queue", "stack", "devmap_hash", "sockhash"}
_BOUNDED_TYPES = {*_COUNTED_TYPES, "stack_trace", "rhash"}
_GROWABLE_TYPES = {"lpm_trie", "devmap_hash", "sockhash", "xskmap", "arena", "rhash"}
_NO_PREALLOC, _RING_OVERWRITES = 1, 1 << 19
_POINTER_SIZE = 8
# The programs of IPAddressAllow=, IPAddressDeny= and RestrictNetworkInterfaces=.
_SYSTEMD_FILTERS = ("sd_fw_", "sd_restrictif_")


def can_fill_up(info: MapInfo) -> bool:
    """Arrays cannot become full, nor can a ring buffer that overwrites its oldest records."""
    overwrites = info.type in _RINGS and info.flags & _RING_OVERWRITES
    return info.type in _BOUNDED_TYPES and not overwrites


def is_sized_to_content(info: MapInfo, users: Collection[Program]) -> bool:
    """systemd creates a filter's map with one entry for each rule, and never inserts again."""
    # Old versions of systemd name neither the trie nor its programs.
    is_unnamed_trie = info.type == "lpm_trie" and not info.name
    prefixes = (*_SYSTEMD_FILTERS, "unnamed_") if is_unnamed_trie else _SYSTEMD_FILTERS
    return bool(users) and all(
        user.type == "cgroup_skb" and user.name.startswith(prefixes) for user in users
    )


def may_have_entry_count(info: MapInfo) -> bool:
    """Return whether the kernel struct of this map type can have its own entry count."""
    if info.type in HASH_TABLES:
        return bool(info.flags & _NO_PREALLOC)
    return info.type in _COUNTED_TYPES


def can_grow(info: MapInfo) -> bool:
    """Return whether the memory that the kernel reports for a map can change."""
    on_demand = info.type in HASH_TABLES and info.flags & _NO_PREALLOC
    return bool(on_demand or info.type in _GROWABLE_TYPES) and not is_memory_nominal()


def get_bucket_count(info: MapInfo) -> int:
    """A hash table's bucket count is `max_entries`, rounded up to a power of two."""
    return 1 << (info.max_entries - 1).bit_length()


def is_memory_nominal() -> bool:
    """Before Linux 6.4, `memlock` is computed from a map's capacity, in whole pages."""
    return _measure_one_slot_array() % mmap.PAGESIZE == 0


def compute_memory(info: MapInfo, memlock: int) -> int | None:
    """Return None if `memlock` excludes the map's contents."""
    if info.type in _RINGS:
        # `memlock` is 0 from Linux 5.11 to 6.3.
        return memlock or (info.max_entries if is_memory_nominal() else None)
    return None if info.type.endswith("_storage") else memlock or None


def compute_program_array_memory(slots: int, charged_pages: int) -> int:
    """Compute the `memlock` of a program array, which is never opened."""
    if is_memory_nominal():
        return (charged_pages or -(-slots * _POINTER_SIZE // mmap.PAGESIZE)) * mmap.PAGESIZE
    return _measure_one_slot_array() + (slots - 1) * _POINTER_SIZE


@cache
def _measure_one_slot_array() -> int:
    """The kernel accounts for an array of perf events as it does for an array of programs."""
    with Map.from_descriptors(PERF_EVENT_ARRAY, "bpfstat_memlock", 1) as array:
        return loaded.get_memlock(array.fd)
