import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.discover.map_arguments import AMBIGUOUS, Instructions

HELPERS = {
    100: "__htab_map_lookup_elem",
    101: "bpf_perf_event_output_tp",
    102: "bpf_ktime_get_ns",
    103: "bpf_ringbuf_reserve",
    104: "bpf_ringbuf_submit",
}


def encode_op(code, target=0, source=0, offset=0, imm=0):
    return struct.pack("<BBhi", code, source << 4 | target, offset, imm)


def encode_map_load(register, map_id):
    return encode_op(0x18, register, 1, imm=map_id) + encode_op(0)


def encode_move(target, source):
    return encode_op(0xBF, target, source)


def encode_branch(count):
    return encode_op(0x15, 9, offset=count)


LOOKUP, OUTPUT, CLOCK, RESERVE, SUBMIT = (encode_op(0x85, imm=helper_id) for helper_id in HELPERS)
SPILL_R1, FILL_R1, EXIT = encode_op(0x7B, 10, 1, -8), encode_op(0x79, 1, 10, -8), encode_op(0x95)
CASES = {
    "direct": (7, [encode_map_load(1, 7), LOOKUP]),
    "second argument": (8, [encode_map_load(1, 7), encode_map_load(2, 8), OUTPUT]),
    "helper without a map": (None, [encode_map_load(1, 7), CLOCK]),
    "saved register": (7, [encode_map_load(6, 7), CLOCK, encode_move(1, 6), LOOKUP]),
    "stack slot": (
        7,
        [encode_map_load(1, 7), SPILL_R1, encode_map_load(1, 8), LOOKUP, FILL_R1, LOOKUP],
    ),
    "paths agree": (7, [encode_map_load(1, 7), encode_branch(2), encode_map_load(1, 7), LOOKUP]),
    "paths differ": (
        AMBIGUOUS,
        [encode_map_load(1, 7), encode_branch(2), encode_map_load(1, 8), LOOKUP],
    ),
    "other path exits": (
        7,
        [encode_map_load(1, 7), encode_branch(3), encode_map_load(1, 8), EXIT, LOOKUP],
    ),
    "long jump": (
        7,
        [encode_map_load(1, 7), encode_op(0x06, imm=3), encode_map_load(1, 8), EXIT, LOOKUP],
    ),
    "loop": (7, [encode_map_load(6, 7), CLOCK, encode_branch(-2), encode_move(1, 6), LOOKUP]),
    "inner map": (AMBIGUOUS, [encode_map_load(1, 7), LOOKUP, encode_move(1, 0), LOOKUP]),
    "parameter": (AMBIGUOUS, [encode_map_load(1, 7), EXIT, LOOKUP]),
    "computed jump": (AMBIGUOUS, [encode_op(0x0D, 3), encode_map_load(1, 7), LOOKUP]),
    "record": (
        7,
        [encode_map_load(1, 7), RESERVE, encode_move(6, 0), CLOCK, encode_move(1, 6), SUBMIT],
    ),
}


def parse_instructions(code):
    return Instructions(code, lambda imm: HELPERS.get(imm, ""))


@pytest.mark.parametrize("case", CASES)
def test_the_map_argument_of_the_last_call_is_resolved(case):
    expected, parts = CASES[case]
    instructions = parse_instructions(b"".join(parts))
    assert instructions.find_map(len(instructions) - 1) == expected


def test_tail_calls_are_skipped_and_subprogram_calls_have_no_helper():
    assert parse_instructions(
        encode_op(0x85, imm=12) + encode_op(0x85, 0, 1, imm=12) + CLOCK
    ).find_calls(0, 3) == {
        1: None,
        2: 102,
    }


@given(st.lists(st.tuples(st.integers(0, 255), st.integers(0, 10), st.integers(-9, 9))))
def test_arbitrary_instructions_never_resolve_to_a_wrong_map(random_fields):
    code = b"".join(
        encode_op(code, target, offset=offset) for code, target, offset in random_fields
    )
    instructions = parse_instructions(encode_map_load(1, 7) + code + LOOKUP)
    assert instructions.find_map(len(instructions) - 1) in (7, AMBIGUOUS)
