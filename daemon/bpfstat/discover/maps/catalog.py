"""Keeps a row for each loaded map, without holding map descriptors."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Set
from functools import cache

from bpfskel import loaded
from bpfskel.closing import Closing
from bpfskel.loaded import TRUNCATED_NAME_LENGTH, MapInfo, ObjectKind
from bpfskel.maps import Records
from bpfskel.native import Descriptor, decode_text

from ...model.labels import get_common_label
from ...model.maps import OWN, MapReport, MapRow, UncountedReason, summarize_maps
from ...model.program import Program
from ...text import escape_text
from ..resource_errors import raise_if_resource_error, suppress_unless_resource_error
from . import kinds
from .holders import Holders, find_own_map_ids
from .names import Definitions, get_declared_name, read_definitions
from .reader import MapReader, MapRecord, decode_map_record

_OWN_PREFIX = "bpfstat_"
_BUCKETS_PER_MAP = 128  # Opening a map takes about as long as counting this many buckets.


def _open_map(map_id: int) -> Descriptor:
    return loaded.open_by_id(ObjectKind.MAP, map_id)


class MapCatalog(Closing):
    """Each method raises OSError if descriptors or memory run out, and can then be retried.

    A map is opened only once its type is known, because a program array must never be opened:
    see prog_array.bpf.c. Work is done only for the maps that have changed.
    """

    def __init__(self, has_iterators: bool) -> None:
        self._reader = MapReader(has_iterators)
        self._holders = Holders(self._reader)
        self._infos: dict[int, MapInfo] = {}
        self._rows: dict[int, MapRow] = {}
        self._counts: dict[int, int] = {}  # the kernel's entry counts, negative if it has none
        self._growable_ids: set[int] = set()
        self._unread_ids: set[int] = set()
        self._unlabelled_ids: set[int] = set()
        self._full_names: dict[int, str] = {}
        self._owners: dict[int, str] = {}  # by program
        self._users: dict[int, list[Program]] = {}
        self._code_bytes: dict[str, int] = {}
        self._report: MapReport | None = None

    def close(self) -> None:
        self._holders.close()
        self._reader.close()

    def refresh(self, programs: Mapping[int, Program], get_owner: Callable[[int], str]) -> None:
        """Read which maps are loaded, their memory, and the counts that the kernel keeps."""
        self._track_users(programs, get_owner)
        records = self._reader.read_all_maps()
        counts = self._list_by_syscalls() if records is None else self._list_by_iterator(records)
        for map_id in self._rows.keys() - counts.keys():
            self._remove_map(map_id)
        changed = {map_id for map_id, _ in counts.items() - self._counts.items()}
        for map_id in changed & self._rows.keys():
            if counts[map_id] >= 0 or self._counts.get(map_id, -1) >= 0:
                self._set_entries(map_id, counts[map_id])
        for map_id in self._growable_ids:
            if map_id in changed or counts[map_id] < 0:
                with suppress_unless_resource_error(), _open_map(map_id) as file:
                    memory = kinds.compute_memory(self._infos[map_id], loaded.get_memlock(file.fd))
                    self._store_row(self._rows[map_id]._replace(memory=memory))
        self._counts = counts
        self._update_labels()

    def find_holders(self, max_seconds: float) -> None:
        """Search for the requested maps' holders for at most `max_seconds`."""
        self._unlabelled_ids |= self._holders.run_search(max_seconds)
        identified = self._unread_ids & self._holders.results.keys()
        for map_id in identified:
            self._add_map(self._holders.results[map_id].record)
        self._read_counts(identified, self._counts)
        for map_id in identified & self._rows.keys():
            if self._counts[map_id] >= 0:
                self._set_entries(map_id, self._counts[map_id])
        self._update_labels()

    def count_hash_tables(self, max_buckets: int) -> None:
        """Count entries of hash tables without a kernel counter; LRU and large tables last."""
        tables = [
            (info.type.startswith("lru_"), kinds.get_bucket_count(info), map_id)
            for map_id, count in self._counts.items()
            if count < 0 and (info := self._infos.get(map_id)) and self._can_count(info)
        ]
        for _, buckets, map_id in sorted(tables):
            if (cost := max(buckets, _BUCKETS_PER_MAP)) > max_buckets:
                self._set_entries(map_id, -1, UncountedReason.TOO_LARGE)
                continue
            max_buckets -= cost
            with suppress_unless_resource_error(), _open_map(map_id) as file:
                self._set_entries(map_id, self._reader.count_elements(file, buckets))

    def build_report(self) -> MapReport:
        """Return the same object for as long as nothing changes."""
        if self._report is None or self._report.unread != len(self._unread_ids):
            self._report = summarize_maps(self._rows.values(), self._code_bytes)._replace(
                unread=len(self._unread_ids), nominal=kinds.is_memory_nominal()
            )
        return self._report

    def _list_by_iterator(self, records: Records) -> dict[int, int]:
        counts = dict(zip(records["id"].tolist(), records["entries"].tolist(), strict=True))
        if not counts.keys() <= self._rows.keys():
            for index, map_id in enumerate(records["id"].tolist()):
                if map_id not in self._rows:
                    self._add_map(decode_map_record(records, index))
        return counts

    def _list_by_syscalls(self) -> dict[int, int]:
        """Read each new map's type through a program that uses it, or later from its holder."""
        counts = dict.fromkeys(loaded.iter_ids(ObjectKind.MAP), -1)
        for map_id in (counts.keys() - self._rows.keys()) & self._users.keys():
            user = self._users[map_id][0]
            with (
                suppress_unless_resource_error(),
                loaded.open_by_id(ObjectKind.PROGRAM, user.id) as file,
            ):
                record = self._reader.read_used_by(file, user.maps.index(map_id))
                if record and record.id == map_id:
                    self._add_map(record)
        unread = counts.keys() - self._rows.keys()
        self._holders.forget(self._unread_ids - counts.keys())
        self._holders.request_search(unread - self._unread_ids, find_process=True)
        self._unread_ids = unread
        self._read_counts(counts.keys(), counts)
        return counts

    def _read_counts(self, map_ids: Set[int], counts: dict[int, int]) -> None:
        for map_id in map_ids & self._infos.keys():
            counts[map_id] = -1
            if self._reader.supports_queries and kinds.may_have_entry_count(self._infos[map_id]):
                with suppress_unless_resource_error(), _open_map(map_id) as file:
                    if record := self._reader.read_by_fd(file):
                        counts[map_id] = record.entries

    def _add_map(self, record: MapRecord) -> None:
        name = decode_text(record.name.partition(b"\0")[0])
        info = MapInfo(record.id, loaded.get_map_type(record.type), name, record.max_entries)
        if info.type == "prog_array":
            memlock = kinds.compute_program_array_memory(record.max_entries, record.charged_pages)
            self._add_row(info._replace(key_size=4, value_size=4), memlock)
            return
        try:
            with _open_map(record.id) as file:
                self._add_row(loaded.get_map_info(file.fd), loaded.get_memlock(file.fd))
        except FileNotFoundError:
            pass  # The map was freed after it was listed.
        except OSError as error:
            raise_if_resource_error(error)
            self._add_row(info, 0)  # A security module forbids opening it, so it has no memlock.

    def _add_row(self, info: MapInfo, memlock: int) -> None:
        can_query = self._reader.supports_queries
        reason = UncountedReason.NO_COUNTER if can_query else UncountedReason.KERNEL_REFUSES
        self._infos[info.id] = info
        self._store_row(
            MapRow(
                info.id,
                info.name,
                info.type,
                memory=kinds.compute_memory(info, memlock),
                max_entries=info.max_entries or None,
                uncounted=reason if kinds.can_fill_up(info) else None,
            )
        )
        self._unread_ids.discard(info.id)
        self._unlabelled_ids.add(info.id)
        self._counts.pop(info.id, None)
        if kinds.can_grow(info):
            self._growable_ids.add(info.id)

    def _remove_map(self, map_id: int) -> None:
        del self._rows[map_id], self._infos[map_id]
        self._full_names.pop(map_id, None)
        self._growable_ids.discard(map_id)
        self._holders.forget((map_id,))
        self._report = None

    def _store_row(self, row: MapRow) -> None:
        if row.id and row != self._rows.get(row.id):
            self._rows[row.id], self._report = row, None

    def _can_count(self, info: MapInfo) -> bool:
        # The entries of an offloaded map are in a device.
        return (
            info.type in kinds.HASH_TABLES and not info.offloaded and self._reader.supports_queries
        )

    def _set_entries(
        self, map_id: int, count: int, reason: UncountedReason = UncountedReason.NO_COUNTER
    ) -> None:
        info = self._infos[map_id]
        if kinds.can_fill_up(info):
            # A count read during concurrent updates can exceed `max_entries`.
            entries = min(count, info.max_entries) if count >= 0 else None
            uncounted = reason if entries is None else None
            self._store_row(self._rows[map_id]._replace(entries=entries, uncounted=uncounted))

    def _track_users(
        self, programs: Mapping[int, Program], get_owner: Callable[[int], str]
    ) -> None:
        owners = {i: OWN if p.own else get_owner(i) for i, p in programs.items()}
        if owners == self._owners:
            return
        changed = {program_id for program_id, _ in owners.items() ^ self._owners.items()}
        users, code_bytes = defaultdict(list), defaultdict[str, int](int)
        for program in programs.values():
            code_bytes[owners[program.id]] += program.memory
            for map_id in program.maps:
                users[map_id].append(program)
        for table in (self._users, users):
            for map_id, map_users in table.items():
                if any(user.id in changed for user in map_users):
                    self._unlabelled_ids.add(map_id)
        self._owners, self._users = owners, dict(users)
        self._code_bytes, self._report = code_bytes, None

    def _update_labels(self) -> None:
        get_definitions, get_own_map_ids = cache(read_definitions), cache(find_own_map_ids)
        for map_id in self._unlabelled_ids & self._rows.keys():
            info, users = self._infos[map_id], self._users.get(map_id, [])
            if self._is_own(info, users, get_own_map_ids):
                self._store_row(self._rows[map_id]._replace(name=OWN, owner=OWN, programs=()))
                continue
            name = self._find_full_name(info, users, get_definitions)
            owner = get_common_label(self._owners[p.id] for p in users)
            if name is None or not owner:
                self._holders.request_search((map_id,), find_process=not owner)
            else:
                self._holders.forget((map_id,))
            holder = self._holders.results.get(map_id)
            self._store_row(
                self._rows[map_id]._replace(
                    name=escape_text(name or info.name or "unnamed"),
                    owner=owner or (holder.owner if holder else ""),
                    programs=tuple(sorted({p.name for p in users})),
                    sized_to_content=kinds.is_sized_to_content(info, users),
                )
            )
        self._unlabelled_ids.clear()

    def _is_own(
        self, info: MapInfo, users: list[Program], get_own_map_ids: Callable[[], Set[int]]
    ) -> bool:
        if not (all(user.own for user in users) if users else info.name.startswith(_OWN_PREFIX)):
            return False
        if users or info.id in get_own_map_ids():
            self._holders.forget((info.id,))
            return True
        # bpfstat holds some arrays only through mmap, and the kernel frees a map after its
        # program. So match by name, unless a pin or another process is found to hold the map.
        self._holders.request_search((info.id,), find_process=True)
        return info.id not in self._holders.results

    def _find_full_name(
        self, info: MapInfo, users: list[Program], get_definitions: Callable[[int], Definitions]
    ) -> str | None:
        # libbpf itself truncates the name of a section's map, such as `agent.rodata`.
        if len(info.name) < TRUNCATED_NAME_LENGTH or "." in info.name:
            return info.name
        if info.id not in self._full_names:
            holder = self._holders.results.get(info.id)
            names = (get_declared_name(info, get_definitions(p.btf_id)) for p in users if p.btf_id)
            if name := next(filter(None, names), holder and holder.get_pinned_name(info.name)):
                self._full_names[info.id] = name
        return self._full_names.get(info.id)
