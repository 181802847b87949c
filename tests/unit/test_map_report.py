"""Merging, capping and formatting of map reports."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.cli.maps import build_json_object, format_text
from bpfstat.model.labels import SEVERAL
from bpfstat.model.maps import OTHER, MapRow, UncountedReason, summarize_maps
from bpfstat.render import map_table

ROWS = st.lists(
    st.builds(
        MapRow,
        id=st.integers(1, 1000),
        name=st.sampled_from("abc"),
        type=st.sampled_from(["hash", "lru_hash"]),
        owner=st.integers(0, 40).map(str),
        memory=st.none() | st.integers(1, 1 << 40),
        max_entries=st.just(100),
        entries=st.none() | st.integers(0, 100),
        instances=st.just(1),
        sized_to_content=st.booleans(),
    ),
    max_size=50,
    unique_by=lambda row: row.id,
)


@given(ROWS, st.booleans(), st.integers(2, 8))
def test_a_cap_keeps_the_totals_the_largest_and_the_fullest(rows, by_name, cap):
    program_bytes = {str(owner): 4096 for owner in range(30)}
    uncapped = summarize_maps(rows, program_bytes).sort_and_cap(by_name)
    capped = summarize_maps(rows, program_bytes).sort_and_cap(by_name, cap)
    retained_rows = [row for row in capped.rows if row.name != OTHER]
    assert len(retained_rows) == min(cap, len(uncapped.rows))
    assert capped.memory == sum(row.memory or 0 for row in rows)
    assert sum(row.instances for row in retained_rows) + capped.over_cap == len(rows)
    assert len(capped.owners) <= 26
    assert sum(map(sum, capped.owners.values())) == capped.memory + 30 * 4096
    for get_value in (lambda row: row.pressure, lambda row: row.memory or 0):
        assert max(map(get_value, retained_rows), default=0) == max(
            map(get_value, uncapped.rows), default=0
        )


def test_a_full_lru_map_does_not_displace_a_filling_map():
    large, lru, filling = (
        MapRow(1, "large", "array", memory=9000),
        MapRow(2, "cache", "lru_hash", memory=20, max_entries=10, entries=10),
        MapRow(3, "flows", "hash", memory=10, max_entries=10, entries=6),
    )
    rows = summarize_maps([large, lru, filling], {}).sort_and_cap(cap=2).rows
    assert [row.name for row in rows] == ["large", OTHER, "flows"]


def test_a_map_sized_to_its_content_neither_displaces_nor_hides_a_filling_map():
    static = MapRow(1, "unnamed", "lpm_trie", "", (), 20, 7, 7, sized_to_content=True)
    filling = MapRow(2, "unnamed", "lpm_trie", "", (), 10, 10, 6)
    report = summarize_maps([static, filling], {})
    assert map_table.format_cells(static, nominal=False)[4:7] == ["7", "7", "-"]
    assert filling in report.sort_and_cap(cap=1).rows
    assert [row.fill for row in report.sort_and_cap(by_name=True).rows] == [0.6]


def test_only_a_cached_reading_has_a_note_on_its_age():
    fresh = summarize_maps([], {})._replace(nominal=True, read_at=1e9)
    cached = fresh._replace(age_seconds=41.5)
    age_note, *other_notes = map_table.build_notes(cached)
    assert "up to 42 s old" in age_note
    assert other_notes == map_table.build_notes(fresh)
    assert [build_json_object(report)["age_seconds"] for report in (fresh, cached)] == [0, 41.5]


def test_merged_maps_have_the_maximum_fill_ratio():
    duplicates = [
        MapRow(1, "policy", "hash", "a", ("in",), 100, 1000, 500),
        MapRow(2, "policy", "hash", "b", ("out",), 10, 10, 9),
        MapRow(3, "policy", "hash", "b", (), 1, 10, None, UncountedReason.TOO_LARGE),
    ]
    assert summarize_maps(duplicates, {}).sort_and_cap(by_name=True).rows == (
        MapRow(None, "policy", "hash", SEVERAL, ("in", "out"), 111, 10, 9, instances=3),
    )


@pytest.mark.parametrize(
    ("fill", "text"), [(0, "0%"), (1e-6, "<1%"), (0.29, "29%"), (0.9999, "99%"), (1, "100%")]
)
def test_only_a_full_map_is_formatted_as_100_percent(fill, text):
    assert map_table.format_percent(fill) == text


def test_the_table_marks_nominal_and_uncounted_values():
    rows = [
        MapRow(1, "flows", "hash", "evil\x1b", tuple("abcde"), 3 << 20, 1000, 250),
        MapRow(2, "stacks", "stack_trace", "", (), 4096, 10, None, UncountedReason.NO_COUNTER),
        MapRow(3, "sockets", "sk_storage"),
    ]
    text = format_text(summarize_maps(rows, {"": 4096})._replace(nominal=True).sort_and_cap())
    assert text.splitlines()[:8] == [
        "ID  NAME     TYPE           MEMORY  ENTRIES    MAX  FILL  OWNER     PROGRAMS",
        " 1  flows    hash         ~3.0 MiB      250  1,000   25%  evil\\x1b  a,b,c,+2",
        " 2  stacks   stack_trace  ~4.0 KiB        ?     10     ?  -         -",
        " 3  sockets  sk_storage          -        -      -     -  -         -",
        "",
        "OWNER         MAPS  PROGRAMS     TOTAL",
        "evil\\x1b  ~3.0 MiB       0 B  ~3.0 MiB",
        "-         ~4.0 KiB   4.0 KiB  ~8.0 KiB",
    ]
    assert UncountedReason.NO_COUNTER.explanation in text
    assert "6.4" in text
