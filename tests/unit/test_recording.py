import json
from types import SimpleNamespace

import pytest

from bpfstat.cli.profile.document import encode_json
from bpfstat.cli.profile.text import format_text
from bpfstat.discover.kallsyms import KernelSymbols
from bpfstat.model.counters import RUN_SECONDS, RUNS, Method
from bpfstat.model.profile import Location, Profile, Stack, Weight
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Sources
from bpfstat.pipeline.attribute import Attribution, CostRecord
from bpfstat.pipeline.profiles.recording import Recording

TRACER = Program(1, "tracer", "tracepoint")


def make_stacks(program, count, samples=1):
    weight = Weight(samples, samples * 1e6)
    return {program: {Stack((Location("f", offset=n),)): weight for n in range(count)}}


def build_program_profiles(recording, program=TRACER, seconds=1.0):
    status = ProgramStatus(program, Sources(Method.KERNEL, None))
    row = Row(Identity(*program[:3]), (status,), {RUNS: 1e6, RUN_SECONDS: seconds})
    return recording.build_profile([row], False, lambda _: False).programs


def test_a_full_profile_keeps_every_sample_in_a_bounded_number_of_stacks():
    recording = Recording(10)
    for _ in range(2):
        recording.add(make_stacks(TRACER, 500), 1.0, "")
    [program] = build_program_profiles(recording)
    assert (len(program.stacks), program.samples) == (11, 1000)
    assert program.get_line_shares()[0][:2] == (Location("(unknown)"), 980)
    for program_id in range(2, 100):
        recording.add(make_stacks(Program(program_id, "other", "xdp"), 5), 1.0, "")
    assert sum(len(entry.stacks) for entry in build_program_profiles(recording)) <= 20


@pytest.mark.parametrize(
    ("program_type", "samples", "seconds", "unsampled"),
    [
        ("tracepoint", 950, 1.0, 0),
        ("tracepoint", 400, 1.0, 0.6),
        ("tracepoint", 2, 0.005, 0),  # 2 samples are not statistically significant.
        ("xdp", 400, 1.0, 0),
    ],
)
def test_run_time_without_samples_is_reported(program_type, samples, seconds, unsampled):
    recording, program = Recording(10), TRACER._replace(type=program_type)
    recording.add(make_stacks(program, 1, samples), 1.0, "")
    assert build_program_profiles(recording, program, seconds)[0].unsampled == pytest.approx(
        unsampled
    )


def test_a_gap_in_the_samples_leaves_no_time_per_run():
    recording = Recording(10)
    recording.add(make_stacks(TRACER, 1, 1000), 1.0, "")
    assert build_program_profiles(recording)[0].ns_per_run == 1000
    recording.add({}, 1.0, "throttled")
    assert build_program_profiles(recording)[0].ns_per_run is None


def test_a_hook_cost_is_reported_as_shared_and_is_absent_without_a_sample():
    recording, programs = Recording(10), {"syscall": {1, 2}, "uprobe": {1}, "tc": {3}}
    records = [CostRecord("syscall", "a", "/", 0.1), CostRecord("tc", "a", "/", 0.3)]
    shares = SimpleNamespace(programs_on=programs, unseen={"uprobe": "trap"})
    for _ in range(2):
        recording.add(make_stacks(TRACER, 1, 500), 1.0, "")
        recording.add_hooks(Attribution(records, {}, None, shares, True, ""))
    profile = Profile(0, 2.0, build_program_profiles(recording))
    assert format_text(profile).splitlines()[3:5] == [
        "  Hook syscall: ~10.0% of a CPU more, shared by the programs on it (2).",
        "  Hook uprobe: not measured, shared by the programs on it (1). Not seen by samples: trap.",
    ]
    assert json.loads(encode_json(profile))["programs"][0]["hooks"] == [
        {"name": "syscall", "sampled-seconds": 0.2, "shared-by": 2, "unseen": None},
        {"name": "uprobe", "sampled-seconds": None, "shared-by": 1, "unseen": "trap"},
    ]
    recording.add({}, 1.0, "throttled")
    assert [hook.nanoseconds for hook in build_program_profiles(recording)[0].hooks] == [None, None]


def test_kernel_symbols_resolve_names_and_addresses(tmp_path):
    path, base = tmp_path / "kallsyms", 0xFFFFFFFF81000000
    path.write_text(
        f"{base:x} T first\n{base + 512:x} t third\t[module]\n{base + 256:x} T second\n"
    )
    symbols = KernelSymbols(path)
    names = [symbols.get_name(base + offset) for offset in (-1, 0, 255, 256, 600, 1 << 20)]
    assert names == [None, "first", "first", "second", "third", None]
    assert [symbols.get_address(name) for name in ("first", "second", "cond")] == [
        base,
        base + 256,
        None,
    ]
    for restricted_content in ("0000000000000000 T first\n", ""):
        path.write_text(restricted_content)
        assert (
            KernelSymbols(path).get_name(base),
            KernelSymbols(path).get_address("first"),
        ) == (
            None,
            None,
        )
