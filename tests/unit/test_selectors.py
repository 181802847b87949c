from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from bpfskel.loaded import PROGRAM_TYPES
from bpfstat.config.selectors import parse_selectors
from bpfstat.errors import UserError

PROGRAMS = [
    SimpleNamespace(id=1, name="xdp_lb", tag="00000000000000aa", type="xdp"),
    SimpleNamespace(id=2, name="cil_from_container", tag="00000000000000bb", type="sched_cls"),
    SimpleNamespace(id=3, name="all", tag="00000000000000aa", type="kprobe"),
    SimpleNamespace(id=4, name="", tag="00000000000000cc", type="xdp"),
]
PINS = {Path("/sys/fs/bpf/lb"): 2}


@pytest.mark.parametrize(
    ("text", "expected_ids", "is_pattern", "by_identity"),
    [
        ("2", [2], False, True),
        ("id:002", [2], False, True),
        ("xdp_lb", [1], False, False),
        ("xdp", [], False, False),
        ("XDP_LB", [], False, False),
        ("cil_from_contai", [2], False, False),
        ("cil_from_conta", [], False, False),
        ("cil_from_contain", [], False, False),
        ("name:all", [3], False, False),
        ("cil_*", [2], True, False),
        ("[!c]?[a-z]*", [1, 3], True, False),
        ("tag:00000000000000AA", [1, 3], False, False),
        ("Type:XDP", [1, 4], True, False),
        ("type:tc", [2], True, False),
        ("pinned:/sys/fs/bpf//lb", [2], False, True),
        ("pinned:/sys/fs/bpf/gone", [], False, True),
        ("all", [1, 2, 3, 4], True, False),
    ],
)
def test_a_selector_matches_the_expected_programs(text, expected_ids, is_pattern, by_identity):
    (selector,) = parse_selectors([text])
    assert [program.id for program in PROGRAMS if selector.matches(program, PINS)] == expected_ids
    assert (selector.is_pattern, selector.by_identity) == (is_pattern, by_identity)


def test_only_a_pin_has_a_path_and_it_is_absolute():
    assert [s.pin for s in parse_selectors(["pinned:lb, 7"])] == [Path.cwd() / "lb", None]


@pytest.mark.parametrize(
    ("text", "remedy"),
    [
        ("type:xpd", "xdp"),
        ("type:kprobes", "did you mean 'kprobe'"),
        ("pined:/x", "did you mean 'pinned:'"),
        ("/sys/fs/bpf/lb", "pinned:PATH"),
        ("3b185187f1855c4c", "tag:3b185187f1855c4c"),
        ("tag:abc", "16 hex digits"),
        ("0", "from 1"),
        ("9" * 5000, "from 1"),
        ("a b", "one comma"),
        ("a,,b", "one comma"),
        ("", "write an id"),
        ("a[", "a glob"),
        ("pinned:", "needs a printable path"),
        ("a," * 9000, "shorten"),
    ],
    ids=lambda text: text[:20],
)
def test_errors_give_the_remedy(text, remedy):
    with pytest.raises(UserError, match=remedy):
        parse_selectors([text])


TOKENS = st.sampled_from([*"*?[]!-,:/ 07az", "tag:", "type:", "pinned:", "id:", "name:", "all"])


@seed(1)
@given(st.lists(TOKENS | st.characters(), max_size=8).map("".join))
def test_any_text_gives_usable_selectors_or_a_printable_error(text):
    try:
        selectors = parse_selectors([text])
    except UserError as error:
        message = str(error)
    else:
        message = ""
        assert all(s.matches(PROGRAMS[0], PINS) in (True, False) for s in selectors)
        assert parse_selectors(s.text for s in selectors) == selectors
    assert message.isprintable()


@seed(1)
@given(
    st.builds(
        SimpleNamespace,
        id=st.integers(1, 2**31 - 1),
        name=st.from_regex(r"[g-z_][A-Za-z0-9_]{0,30}", fullmatch=True),
        tag=st.binary(min_size=8, max_size=8).map(bytes.hex),
        type=st.sampled_from(PROGRAM_TYPES),
    )
)
def test_every_selector_derived_from_a_program_matches_it(program):
    texts = [
        str(program.id),
        program.name,
        program.name[:15],
        f"{program.name[:3]}*",
        f"tag:{program.tag}",
        f"type:{program.type}",
    ]
    selectors = parse_selectors([" , ".join(texts)])
    assert [selector.text for selector in selectors] == texts
    assert all(selector.matches(program, {}) for selector in set(selectors))
