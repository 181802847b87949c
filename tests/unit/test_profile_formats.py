import json

import pytest

from bpfstat.cli.profile.document import encode_json
from bpfstat.cli.profile.text import format_text
from bpfstat.model.profile import Location, MapName, Profile, ProgramProfile, Stack, Weight
from bpfstat.render.flame_graph import format_folded, render_html
from tests.support.daemon import run_bpfstat

HOSTILE = '</script><!--<img src=x onerror="document.title=1">\x1b[2J;\u00e9'
CALL = Location("lb", "/src/lb.c", 10, "return track(key);")
PARSE = Location("lb", "/src/lb.c", 7, "parse(packet);")
LOOKUP = Location("track", "/src/ct.h", 20, "entry = lookup(&flows, key);")


def make_program(stacks, runs=1e6, name="lb", **fields):
    weighted = tuple((stack, Weight(count, count * 1e6)) for stack, count in stacks)
    return ProgramProfile(7, name, "xdp", weighted, runs, **fields)


def make_profile(*programs):
    return Profile(1.7e9, 10.0, programs)


def make_balancer(lookups=600, parse=PARSE, **fields):
    stacks = [
        (Stack((CALL, LOOKUP), MapName("flows", 3), ("htab_lookup", "jhash")), lookups),
        (Stack((parse,)), 200),
        (Stack((CALL, parse._replace(function="track"))), 100),
        (Stack((CALL, LOOKUP)), 100),
    ]
    return make_program(stacks, **fields)


def test_text_merges_the_rows_of_a_line_and_gives_nanoseconds_per_run():
    assert format_text(make_profile(make_balancer())).splitlines()[2:] == [
        "lb (id 7, xdp): 1,000 samples, ~10.0% of a CPU, ~1.00k ns per run",
        "  Hook: none known, so not measured.",
        "",
        "  SHARE  NS/RUN  SAMPLES  LINE",
        "  70.0%     700      700  ct.h:20  entry = lookup(&flows, key);",
        "  30.0%     300      300  lb.c:7   parse(packet);",
        "",
        "  SHARE  NS/RUN  SAMPLES  FUNCTION",
        "  80.0%     800      800  track",
        "  20.0%     200      200  lb",
        "",
        "  SHARE  NS/RUN  SAMPLES  HELPER",
        "  60.0%     600      600  htab_lookup",
        "",
        "  SHARE  NS/RUN  SAMPLES  MAP",
        "  60.0%     600      600  flows",
    ]


def test_text_summarizes_omitted_rows():
    text = format_text(make_profile(make_balancer(), make_balancer()), rows=1)
    assert "30.0%     300      300  (1 more)" in text
    assert "1 more programs have 1,000 samples" in text


@pytest.mark.parametrize("fields", [{"runs": None}, {"runs": 0}, {"unsampled": 0.8}])
def test_time_per_run_is_absent_rather_than_wrong(fields):
    [program] = json.loads(encode_json(make_profile(make_balancer(**fields))))["programs"]
    assert {entry["ns-per-run"] for entry in [program, *program["lines"], *program["maps"]]} == {
        None
    }


def test_few_samples_and_missing_lines_are_explained():
    text = format_text(make_profile(make_program([(Stack((Location("lb", offset=26),)), 25)])))
    assert "lb+0x1a" in text and "clang -g" in text and "off by 20 points" in text
    assert "Too few" not in format_text(make_profile(make_balancer()))


def test_the_flame_graph_has_each_note_once_with_the_program_ids():
    first = make_program([(Stack((PARSE,)), 25)])
    page = render_html(make_profile(first, first._replace(id=8)))
    assert page.count("Too few samples") == 1
    assert "lb (id 7), lb (id 8): Too few samples" in page


def test_folded_frames_are_program_subprogram_line_map_and_kernel():
    assert format_folded(make_profile(make_balancer())).splitlines() == [
        "lb;lb.c:7 200",
        "lb;track;ct.h:20 100",
        "lb;track;ct.h:20;map:flows;htab_lookup;jhash 600",
        "lb;track;lb.c:7 100",
    ]


def test_source_text_is_escaped():
    hostile = make_profile(make_balancer(parse=Location("lb", "a;b\n.c", 7, HOSTILE)))
    assert "\x1b" not in format_text(hostile) and r"\x1b[2J" in format_text(hostile)
    assert r"lb;a\x3bb\n.c:7 200" in format_folded(hostile).splitlines()
    assert json.loads(encode_json(hostile))["programs"][0]["lines"][1]["text"] == HOSTILE


@pytest.fixture
def compare(tmp_path):
    def run_compare(old, new, *flags):
        for name, content in (("old", old), ("new", new)):
            (tmp_path / name).write_bytes(
                content if isinstance(content, bytes) else encode_json(content)
            )
        return run_bpfstat("compare", tmp_path / "old", tmp_path / "new", *flags)

    return run_compare


def test_compare_shows_changed_costs_and_ignores_moved_lines(compare):
    new = make_balancer(lookups=1200, parse=PARSE._replace(line=9))
    result = compare(make_profile(make_balancer(), make_balancer(name="gone")), make_profile(new))
    assert (result.returncode, result.stderr) == (0, "")
    assert [" ".join(line.split()) for line in result.stdout.splitlines() if line] == [
        "lb (xdp): ~1000.0 to ~1600.0 ns per run, +60.0% +-15.3%",
        "OLD NEW CHANGE NOISE LINE",
        "700.0 1300.0 +600.0 134.2 ct.h:20 entry = lookup(&flows, key);",
        "OLD NEW CHANGE NOISE HELPER",
        "600.0 1200.0 +600.0 127.3 htab_lookup",
        "OLD NEW CHANGE NOISE MAP",
        "600.0 1200.0 +600.0 127.3 flows",
        "gone (xdp): no samples in NEW",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_compare_reads_a_profile_with_a_bom_crlf_and_blank_lines(compare, encoding):
    original = make_profile(make_balancer())
    text = "\ufeff" + encode_json(original).decode().replace("\n", "\r\n\r\n")
    result = compare(original, text.encode(encoding))
    assert (result.returncode, result.stderr) == (0, "")
    assert "~1000.0 to ~1000.0 ns per run" in result.stdout


@pytest.mark.parametrize(
    ("new", "flags", "cause"),
    [
        (make_profile(make_balancer(runs=None)), [], "no time per run in NEW"),
        (make_profile(make_balancer()), ["--fail-above", "5"], "need the counts of"),
        (b'{"counter-value": "1"}', [], "only the other is a profile"),
        (encode_json(make_profile(make_balancer()))[:300], [], "truncated"),
        (
            encode_json(make_profile()).replace(b'profile": 1', b'profile": 2'),
            [],
            "another version",
        ),
    ],
    ids=["no runs", "limit", "stat", "cut", "version"],
)
def test_compare_refuses_profiles_that_it_cannot_compare(compare, new, flags, cause):
    result = compare(make_profile(make_balancer()), new, *flags)
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr
