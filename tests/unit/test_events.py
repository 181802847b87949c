import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from bpfskel import pfm
from bpfstat.config import known_events, pmus, tracepoints
from bpfstat.config.event import Encoding, EventSource
from bpfstat.config.events import MAX_EVENTS, parse_events
from bpfstat.errors import UserError

CORE = {
    "format/event": "config:0-7,32-35",
    "format/umask": "config:8-15",
    "format/inv": "config:23",
    "format/ldlat": "config1:0-15",
    "format/far": "config3:0-3",
    "events/retired": "event=0xc0,umask=0x01",
    "events/retired.unit": "things",
    "events/slots": "event=0x00,umask=0x4",
}
OTHER_PMUS = {
    "software": {"type": 1},
    "msr": {"type": 9, "format/event": "config:0-63", "events/tsc": "event=0x00"},
    "power": {"type": 11, "cpumask": 0, "events/energy-pkg": "config=2"},
    "intel_pt": {"type": 12},
}
BIG_CPUS, LITTLE_CPUS = frozenset({0, 1}), frozenset({2, 3, 5})
shared_sysfs_settings = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


def write_tree(root, directories):
    for directory, files in directories.items():
        for name, content in files.items():
            path = root / directory / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{content}\n")
    return root


@pytest.fixture(autouse=True)
def host(tmp_path, monkeypatch):
    sysfs = write_tree(tmp_path / "plain", {"cpu": {"type": 4, **CORE}, **OTHER_PMUS})
    tracefs = {
        "kmem": {"kmalloc/id": 7, "kfree/id": 8, "enable": 0},
        "many": {f"e{n}/id": 100 + n for n in range(MAX_EVENTS + 1)},
        ".": {"enable": 0},
    }
    monkeypatch.setattr(pmus, "SYSFS", sysfs)
    monkeypatch.setattr(tracepoints, "ROOTS", (write_tree(tmp_path / "tracefs", tracefs),))


@pytest.fixture
def hybrid(host, tmp_path, monkeypatch):
    core_pmus = {
        "cpu_atom": {"type": 10, "cpus": "2-3,5", **CORE, "events/retired": "event=0xc2"},
        "cpu_core": {"type": 4, "cpus": "0-1", **CORE},
    }
    monkeypatch.setattr(pmus, "SYSFS", write_tree(tmp_path / "hybrid", core_pmus))


def parse_event(text):
    ((event,),) = parse_events([text])
    return event


@pytest.mark.parametrize(
    ("text", "label", "encoding", "multiplexes"),
    [
        ("cpu-cycles", "cycles", Encoding(0, 0), True),
        ("Branch-Instructions:k", "branches", Encoding(0, 4), True),
        ("branch-misses", "branch-misses", Encoding(0, 5), True),
        ("faults:I", "page-faults:I", Encoding(1, 2), False),
        ("l1d-miss", "L1-dcache-load-misses", Encoding(3, 0x10000), True),
        ("l1d_loads", "L1-dcache-loads", Encoding(3, 0), True),
        ("llc_misses", "LLC-load-misses", Encoding(3, 0x10002), True),
        ("dtlb_misses", "dTLB-load-misses", Encoding(3, 0x10003), True),
        ("itlb_misses", "iTLB-load-misses", Encoding(3, 0x10004), True),
        ("r01A8", "r1a8", Encoding(4, 0x1A8), True),
        ("cpu/r1a8/", "cpu/r1a8/", Encoding(4, 0x1A8), True),
        ("cpu/cycles/k", "cpu/cycles/", Encoding(0, 0), True),
        ("cpu/event=0x1c2, inv/", "cpu/event=0x1c2,inv/", Encoding(4, 0x1008000C2), True),
        ("cpu/retired,umask=2/", "cpu/retired,umask=2/", Encoding(4, 0x2C0), True),
        ("cpu/ldlat=3,config2=9/", "cpu/ldlat=3,config2=9/", Encoding(4, 0, 3, 9), True),
        ("RETIRED", "retired", Encoding(4, 0x1C0), True),
        ("tsc", "tsc", Encoding(9, 0), False),
        ("kmem:kfree", "kmem:kfree", Encoding(2, 8), False),
    ],
)
def test_a_single_event_is_parsed(text, label, encoding, multiplexes):
    event = parse_event(text)
    assert (event.name, event.label) == (text, label)
    assert (event.encodings, event.multiplexes) == ((encoding,), multiplexes)


def test_each_event_has_the_expected_source():
    sources = [event.source for (event,) in parse_events(["runs,cpu-clock,task-clock,cs,faults"])]
    assert sources == [
        EventSource.RUNS,
        EventSource.CLOCK,
        EventSource.CLOCK,
        EventSource.SWITCHES,
        EventSource.COUNTER,
    ]


def test_lists_groups_names_and_wildcards_are_parsed():
    texts = ["cycles, cycles,{cs,cpu/inv,name='a,b'/,kmem:*}", "cycles/name=c/,km?m:k*:k\n"]
    assert [[event.label for event in group] for group in parse_events(texts)] == [
        ["cycles"],
        ["cycles"],
        ["context-switches", "a,b", "kmem:kfree", "kmem:kmalloc"],
        ["c"],
        ["kmem:kfree"],
        ["kmem:kmalloc"],
    ]
    assert parse_event("cycles/name=c/").name == "c"


@pytest.mark.parametrize("text", ["{cycles,branches:I}:kD", "{cycles:k,branches:kID}"])
def test_only_the_leader_of_a_group_is_pinned(text):
    ((leader, member),) = parse_events([text])
    assert leader.flags == {"pinned", "exclude_user", "exclude_hv"}
    assert member.flags == {"exclude_idle", "exclude_user", "exclude_hv"}


@pytest.mark.parametrize(
    ("text", "encodings"),
    [
        ("instructions", [(0, 10 << 32 | 1, LITTLE_CPUS), (0, 4 << 32 | 1, BIG_CPUS)]),
        ("LLC-loads", [(3, 10 << 32 | 2, LITTLE_CPUS), (3, 4 << 32 | 2, BIG_CPUS)]),
        ("r3c", [(10, 0x3C, LITTLE_CPUS), (4, 0x3C, BIG_CPUS)]),
        ("retired", [(10, 0xC2, LITTLE_CPUS), (4, 0x1C0, BIG_CPUS)]),
        ("cpu_atom/cycles/", [(0, 10 << 32, LITTLE_CPUS)]),
        ("cpu_core/event=1/", [(4, 1, BIG_CPUS)]),
        ("faults", [(1, 2, None)]),
    ],
)
def test_a_hybrid_host_has_an_encoding_for_each_core_type(hybrid, text, encodings):
    assert [(e.type, e.config, e.cpus) for e in parse_event(text).encodings] == encodings


def test_arm_core_types_share_a_generic_encoding(tmp_path, monkeypatch):
    core_pmus = {"armv8_a53": {"type": 8, "cpus": "2-3,5"}, "armv8_a72": {"type": 9, "cpus": "0-1"}}
    monkeypatch.setattr(pmus, "SYSFS", write_tree(tmp_path / "arm", core_pmus))
    assert parse_event("instructions").encodings == (
        Encoding(0, 1, cpus=LITTLE_CPUS),
        Encoding(0, 1, cpus=BIG_CPUS),
    )


def test_a_group_cannot_span_core_types(hybrid):
    assert len(parse_events(["{cycles,faults,r3c}"])[0]) == 3
    with pytest.raises(UserError, match="different kinds of CPU"):
        parse_events(["{cpu_core/cycles/,cpu_atom/cycles/}"])


def test_generic_events_need_no_pmu_tracefs_or_libpfm(tmp_path, monkeypatch):
    monkeypatch.setattr(pmus, "SYSFS", tmp_path / "none")
    monkeypatch.setattr(tracepoints, "ROOTS", (tmp_path / "none",))
    monkeypatch.setattr(pfm, "_load_library", lambda: None)
    assert parse_event("cycles").encodings == (Encoding(0, 0),)
    with pytest.raises(UserError, match="mount -t tracefs"):
        parse_event("kmem:kfree")
    with pytest.raises(UserError, match="need libpfm4"):
        parse_event("uops_issued.any")


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("cyles", "did you mean 'cycles'"),
        ("LLC-lod-misses", "did you mean 'LLC-load-misses'"),
        ("kmem:kmaloc", "did you mean 'kmem:kmalloc'"),
        ("cpu/umsk=1/", "did you mean 'umask'"),
        ("cpuu/event=1/", "did you mean 'cpu'"),
        ("iTLB-stores", "no such event"),
        ("cycles:u", "run in the kernel"),
        ("{cycles,cs}:h", "run in the kernel"),
        ("cycles:pp", "precise"),
        ("cycles:z", "not a modifier"),
        ("{cycles,cs}:W", "never splits"),
        ("task-clock:I", "no perf counter"),
        ("topdown-retiring", "top-down"),
        ("cpu/slots,inv/", "top-down"),
        ("r8000", "top-down"),
        ("dummy", "counts nothing"),
        ("software/config=10/", "counts nothing"),
        ("duration_time", "task-clock"),
        ("power/energy-pkg/", "shared between CPUs"),
        ("energy-pkg", "shared between CPUs"),
        ("intel_pt//", "no counter"),
        ("mem:0x1000:rw", "breakpoints"),
        ("cpu/event=1,period=9/", "sampling"),
        ("cpu/umask=256/", "from 0 to 0xff"),
        ("cpu/far=1/", "config3"),
        ("cpu//", "names no event"),
        ("software/\x1dconfig/", "write NAME"),
        ("cycles/name=time/", "choose another name"),
        ("cycles/name=/", "name= takes"),
        ("cycles,branches/name=cycles/", "two different events"),
        ("cycles/name=a/,cycles/name=a/I", "two different events"),
        ("cycles,", "empty entry"),
        ("{cycles", "no partner"),
        ("cpu/event=1", "no partner"),
        ("{cs,{cycles}}", "do not nest"),
        ("cycles branches", "commas between"),
        ("many:*", "more than 64"),
        ("{many:*}", "more than 64"),
        pytest.param("x" * 20000, "shorten", id="long"),
    ],
)
def test_errors_state_the_reason(text, reason):
    with pytest.raises(UserError, match=reason):
        parse_events([text])


TOKENS = st.sampled_from(
    [*"{}/,:=*[]'. kuD1", "cycles", "cpu/", "kmem:", "event", "name=", "retired", "r1", "0x"]
)


@seed(1)
@settings(shared_sysfs_settings, max_examples=400)
@given(st.lists(TOKENS, max_size=7).map("".join) | st.text(max_size=12))
def test_any_text_gives_events_or_a_printable_error(text):
    try:
        messages = [event.name + event.label for group in parse_events([text]) for event in group]
    except UserError as error:
        messages = [str(error)]
    assert messages
    assert all(line.isprintable() for line in messages)


@seed(1)
@shared_sysfs_settings
@given(
    st.lists(
        st.lists(st.sampled_from(known_events.list_event_names()), min_size=1, max_size=4),
        max_size=4,
    )
)
def test_names_and_labels_round_trip(names):
    groups = parse_events(f"{{{','.join(group)}}}" for group in names)
    assert [[event.name for event in group] for group in groups] == names
    for event in (event for group in groups for event in group):
        reparsed = parse_event(event.label)
        assert (reparsed.label, reparsed.encodings) == (event.label, event.encodings)


@seed(1)
@shared_sysfs_settings
@given(st.integers(1, 0xFFF), st.integers(0, 3))
def test_a_split_bit_field_encodes_every_value(event, umask):
    (encoding,) = parse_event(f"cpu/umask={umask},event={event:#x}/").encodings
    assert encoding.config == (event >> 8) << 32 | umask << 8 | event & 0xFF
