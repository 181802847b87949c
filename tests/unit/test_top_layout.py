"""Every view of `top` fits a terminal without truncating a number."""

import re

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from bpfstat.cli.top.columns import Glyphs, truncate_text
from bpfstat.cli.top.feed import SnapshotSource
from bpfstat.cli.top.maps import ScreenWithMaps
from bpfstat.cli.top.report import Frame
from bpfstat.cli.top.view import View
from bpfstat.errors import UserError
from bpfstat.model.costs import CostRates, GroupRates, Part
from bpfstat.model.counters import Method
from bpfstat.model.display_value import DisplayValue
from bpfstat.model.maps import MapReport, MapRow
from bpfstat.model.profile import Location, Profile, ProgramProfile, Stack, Weight
from bpfstat.model.program import Program
from bpfstat.model.rates import ProgramRates
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Snapshot, Sources
from bpfstat.render.tables import get_text_width

KEYS_BY_VIEW = {"programs": "", "owners": "g", "cgroups": "gg", "maps": "m", "profile": "\n"}
NAMES = st.text("ab_/漢", min_size=1, max_size=70)
COUNTS = st.integers(1, 2**32 - 1)


class ProfileSource(SnapshotSource):
    def __init__(self, profile):
        self._profile, self.error = profile, None

    def set_profiled_program(self, program_id):
        self.read_profile()

    def stop_profile(self):
        self.read_profile()

    def read_profile(self):
        if self.error:
            raise self.error
        return self._profile


def build_screen(keys, name="lb", count=2_097_152, value=12.5):
    """Return a screen after `keys`, and its source. Every view has `name`, `count` and `value`."""
    display_value = DisplayValue(value, estimated=True)
    sources = Sources(Method.KERNEL, Method.SAMPLE)
    status = ProgramStatus(Program(count, name, "sched_cls"), sources, owner=name)
    row = Row(Identity(count, name, "sched_cls"), (status,), {})
    program = ProgramRates(
        row,
        display_value,
        display_value,
        display_value,
        display_value,
        {"cycles": display_value},
        (),
    )
    totals = CostRates(
        owners=[GroupRates(name, display_value, dict.fromkeys(Part, display_value))],
        cgroups=[GroupRates(name, display_value, {name: display_value, "other": display_value})],
        hooks={"tracepoint": display_value, "uprobe": display_value},
    )
    map_row = MapRow(count, name, "lru_percpu_hash", name, (name,), count, count, count // 2, None)
    snapshot = Snapshot(maps=MapReport((map_row, map_row._replace(instances=count)), loaded=count))
    stack = Stack((Location(name, "lb.c", count, "return 12345;"),)), Weight(count, count * 1e6)
    profiled = ProgramProfile(count, name, "sched_cls", (stack,), count * 1000)
    source = ProfileSource(Profile(0, 10.0, (profiled,)))
    frame = Frame("host", 0, snapshot, [program], totals=totals)
    screen = ScreenWithMaps(View(), frame, Glyphs(), source)
    for key in keys:
        screen.handle_key(key)
    if screen.profile:
        screen.profile.refresh()
    return screen, source


def render_screen(screen, width=80, height=24):
    lines = screen.build_lines(width, height)
    return "\n".join("".join(text for text, _ in line).rstrip() for line in lines)


def find_numbers(text):
    return set(re.findall(r"\d+(?:[,.:]\d+)*[kMGT]?%?(?: (?:[KMGT]i)?B\b)?", text))


@pytest.mark.parametrize("view", KEYS_BY_VIEW)
@given(st.integers(20, 160), NAMES, COUNTS, st.floats(0, 1e16))
@example(80, "a" * 30, 2_097_184, 0.001)
def test_no_view_truncates_a_number(view, width, name, count, value):
    screen, _ = build_screen(KEYS_BY_VIEW[view], name, count, value)
    text = render_screen(screen, width)
    assert find_numbers(text) <= find_numbers(render_screen(screen, 2000))
    assert max(map(get_text_width, text.split("\n"))) <= width


@given(st.integers(20, 160), NAMES, COUNTS)
def test_fill_and_time_per_run_are_shown_at_any_width(width, name, count):
    assert "FILL" in render_screen(build_screen("m", name, count)[0], width)
    assert "~1.00k ns per run" in render_screen(build_screen("\n", name, count)[0], width)


@given(NAMES)
def test_80_columns_show_every_number_of_a_map(name):
    cells = render_screen(build_screen("m", name)[0]).split("\n")[3].split()
    assert {"2097152", "2.0", "MiB", "1,048,576", "2,097,152", "50%"} <= set(cells)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("max 2,097,184", "max …"), ("use 12.5 MiB", "use …"), ("work_1000000", "work_1000…")],
)
def test_truncation_omits_a_partial_number_but_shortens_an_identifier(text, expected):
    assert truncate_text(text, 10, Glyphs()).rstrip() == expected


def test_the_help_defines_every_term_within_80x24():
    screen, _ = build_screen("?")
    first_page = render_screen(screen)
    screen.handle_key("KEY_NPAGE")
    last_page = render_screen(screen)
    assert "More below" in first_page and "More below" not in last_page
    assert "…" not in first_page + last_page
    for term in ("hook", "probed", "method", "PROGRAMS", "HOOKS", "PROCESS", "<res"):
        assert f"\n  {term}  " in first_page + last_page
    screen.handle_key("x")
    assert "q quit" in render_screen(screen)


@pytest.mark.parametrize("error", [UserError("no daemon"), OSError("no daemon")])
def test_a_profile_reports_an_error_of_its_source_and_can_be_closed_and_reopened(error):
    screen, source = build_screen("\n")
    source.error = error
    screen.profile.refresh()
    assert render_screen(screen).startswith("no daemon\n")
    assert screen.handle_key("\x1b") and screen.profile is None
    screen.handle_key("\n")
    assert render_screen(screen).startswith("no daemon\n")
