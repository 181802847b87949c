"""The landing page."""

from html.parser import HTMLParser

from bpfstat.model.counters import (
    CPU_SECONDS,
    RUN_SECONDS,
    RUNS,
    SAMPLES,
    TIME,
    CounterKey,
    CounterKind,
    Method,
)
from bpfstat.model.program import Program
from bpfstat.model.reasons import Reason
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Snapshot, Sources
from bpfstat.pipeline.select_sources.rows import find_estimates
from bpfstat.render.landing import render_landing_page


class Page(HTMLParser):
    """`rows` hold the increase over `seconds`; the previous totals are 10 times that increase."""

    def __init__(self, *rows, seconds=2, **snapshot_fields):
        super().__init__()
        self.tags, self.texts = set(), []

        def make_snapshot(taken_at, multiplier):
            totals = [{key: n * multiplier for key, n in row.counters.items()} for row in rows]
            scaled = [row._replace(counters=total) for row, total in zip(rows, totals, strict=True)]
            return Snapshot(taken_at, tuple(scaled), **snapshot_fields)

        self.feed(
            render_landing_page(
                make_snapshot(50, 10), make_snapshot(50 + seconds, 11), "/metrics"
            ).decode()
        )
        self.text = " ".join(" ".join(self.texts).split())

    def handle_starttag(self, tag, _):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts += filter(None, [data.strip()])

    def get_cells(self, name):
        start = self.texts.index(name) + 3
        return self.texts[start : start + 3]


def make_row(program_id, name, counters, cpu=Method.KERNEL, **status):
    member = ProgramStatus(Program(program_id, name, "xdp"), Sources(Method.KERNEL, cpu), **status)
    return Row(
        Identity(program_id, name, "xdp"), (member,), counters, estimated=find_estimates([member])
    )


def make_run_counters(runs, seconds):
    timed_runs_key = CounterKey(CounterKind.EVENT_RUNS, TIME)
    return {RUNS: runs, timed_runs_key: runs, RUN_SECONDS: seconds, CPU_SECONDS: seconds}


def test_the_page_shows_current_rates_and_marks_estimates():
    page = Page(
        make_row(1, "sampled", {CPU_SECONDS: 0.02, SAMPLES: 22}, Method.SAMPLE),
        make_row(2, "exact", make_run_counters(1e6, 0.5)),
        make_row(3, "windowed", make_run_counters(4e6, 0.2), coverage={"runs": 0.1, TIME: 0.1}),
        *(make_row(program_id, "unmeasured", {}) for program_id in range(4, 100)),
    )
    assert page.get_cells("exact") == ["25.0", "500k", "500"]
    assert page.get_cells("windowed") == ["~10.0", "~2.00M", "~50.0"]
    assert page.get_cells("sampled") == ["~1.00", "-", "-"]
    assert page.get_cells("unmeasured") == ["-"] * 3
    names = ["exact", "windowed", "sampled", "unmeasured"]
    assert sorted(names, key=page.texts.index) == names
    assert page.texts.count("unmeasured") == 22
    assert "loaded: 99. BPF takes ~36.0% of one CPU. Rates cover the last 2.0 s." in page.text


def test_a_stalled_daemon_shows_no_rates():
    page = Page(make_row(1, "lb", make_run_counters(0, 0)), seconds=0)
    assert page.get_cells("lb") == ["-"] * 3
    assert "has stopped collecting" in page.text


def test_markup_and_control_characters_are_escaped():
    unsafe_text = "<script>\udcff\x1b"
    page = Page(
        make_row(
            1, unsafe_text, {}, owner=unsafe_text, attached_to=unsafe_text, unprobed=Reason.NO_BTF
        ),
        supported={unsafe_text: False},
    )
    assert "script" not in page.tags
    assert page.text.count(r"<script>\udcff\x1b") == 5
    assert f"(id 1): {Reason.NO_BTF.explanation}" in page.text


def test_the_page_reports_that_no_programs_are_loaded():
    assert "No BPF programs are loaded." in Page().texts
