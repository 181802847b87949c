import pytest
from hypothesis import given, seed
from hypothesis import strategies as st

from bpfstat import mounts
from bpfstat.config.filters import MAX_COMPARISONS, Comparison, Operator, Term, parse_filter
from bpfstat.errors import UserError


def test_or_binds_tighter_than_the_comma():
    parsed = parse_filter(' UID>=1000, comm == kworker/0:1||comm!="a, b", cpu & 0x10\r\n')
    assert parsed.clauses == (
        (Comparison(Term.UID, Operator.GE, 1000),),
        (
            Comparison(Term.COMM, Operator.EQ, b"kworker/0:1"),
            Comparison(Term.COMM, Operator.NE, b"a, b"),
        ),
        (Comparison(Term.CPU, Operator.AND, 16),),
    )
    assert parsed.task_terms == (Term.UID, Term.COMM)
    assert {parsed} == {parse_filter(parsed.text)}


@pytest.mark.parametrize(
    ("marked_text", "remedy"),
    [
        ("pid == 1 ^&& cpu == 0", "comma"),
        ("pid == 1 ^or cpu == 0", "write ||"),
        ("^(pid == 1)", "no brackets"),
        ("pid ^= 1", "write =="),
        ("pid ^=> 1", "write >="),
        ("^cgruop == a", "did you mean 'cgroup'"),
        ("^", "choose from cpu, pid"),
        ("pid^", "expected an operator"),
        ("pid ==^", "value for pid"),
        ("pid == 1,^", "expected a term"),
        ("pid == 1 ^2", "expected a comma"),
        ("pid == ^-1", "from 0 to"),
        ("pid == ^4294967296", "from 0 to"),
        ("comm ^< a", "use == or !="),
        ("cgroup ^& 1", "use == or !="),
        ("comm == ^'a", "never closed"),
        ("comm == ^ngin*", "no wildcards"),
        ("comm == ^systemd-journald", "write 'systemd-journal'"),
        ("comm == ^éééééééé", "15 bytes"),
        ("cpu>0," * MAX_COMPARISONS + "^cpu>0", "more than 16"),
    ],
)
def test_an_error_marks_the_column(marked_text, remedy):
    text = marked_text.replace("^", "")
    with pytest.raises(UserError) as error_info:
        parse_filter(text)
    message, echoed_text, caret = str(error_info.value).split("\n")
    assert remedy in message
    assert (echoed_text, caret) == (f"  {text}", " " * (2 + marked_text.index("^")) + "^")


@pytest.fixture
def hierarchy(tmp_path, monkeypatch):
    root = tmp_path / "c group"
    (root / "system.slice/a@1.service").mkdir(parents=True)
    (root / "cgroup.procs").touch()
    mount_point = str(root).replace(" ", r"\040")
    (tmp_path / "mounts").write_text(
        f"cgroup /v1 cgroup rw 0 0\nnone {mount_point} cgroup2 rw 0 0\n"
    )
    monkeypatch.setattr(mounts, "TABLE", tmp_path / "mounts")
    return root


@pytest.mark.parametrize("prefix", ["", "/", "{root}/"])
def test_a_cgroup_resolves_to_its_directory(hierarchy, prefix):
    path = "system.slice/a@1.service"
    ((comparison,),) = parse_filter(f"cgroup == '{prefix.format(root=hierarchy)}{path}'").clauses
    assert comparison.value == hierarchy / path


@pytest.mark.parametrize("path", ["..", "cgroup.procs", "x" * 5000], ids=lambda p: p[:12])
def test_an_invalid_cgroup_path_is_rejected(hierarchy, path):
    with pytest.raises(UserError, match=r"cannot (be|contain)"):
        parse_filter(f"cgroup == {path}")


def test_a_cgroup_filter_requires_a_cgroup2_mount(hierarchy):
    mounts.TABLE.write_text("cgroup /v1 cgroup rw 0 0\n")
    with pytest.raises(UserError, match="not mounted"):
        parse_filter("cgroup == /")


TOKENS = st.sampled_from(
    [*(t.value for t in Term), *(o.value for o in Operator), *",|()'\" /1\n\0\udc80", "||", "0x"]
)
PREFIXES = st.sampled_from(["", "pid<", "comm==", "cgroup==", "cpu==1"])


@seed(1)
@given(PREFIXES, st.lists(TOKENS | st.characters(), max_size=8).map("".join))
def test_any_text_gives_a_filter_or_a_printable_error(prefix, suffix):
    try:
        parsed = parse_filter(prefix + suffix)
    except UserError as error:
        lines = str(error).split("\n")
    else:
        assert parse_filter(parsed.text) == parsed
        return
    assert [line.isprintable() for line in lines] == [True] * 3


COMPARISONS = st.builds(
    Comparison,
    st.sampled_from([Term.CPU, Term.PID, Term.TID, Term.UID, Term.GID]),
    st.sampled_from(Operator),
    st.integers(0, 2**32 - 1),
) | st.builds(
    Comparison,
    st.just(Term.COMM),
    st.sampled_from([Operator.EQ, Operator.NE]),
    st.text("ab ,|&=(*'", min_size=1, max_size=15).map(str.encode),
)


@seed(1)
@given(
    st.lists(st.lists(COMPARISONS, min_size=1, max_size=4).map(tuple), min_size=1, max_size=4),
    st.sampled_from(["", " ", "\t"]),
    st.sampled_from([str, hex]),
)
def test_a_formatted_filter_round_trips(clauses, whitespace, format_number):
    def format_comparison(comparison):
        value = (
            f'"{comparison.value.decode()}"'
            if comparison.term is Term.COMM
            else format_number(comparison.value)
        )
        return whitespace.join(("", comparison.term.value, comparison.operator.value, value, ""))

    text = ",".join("||".join(map(format_comparison, clause)) for clause in clauses)
    assert parse_filter(text).clauses == tuple(clauses)
