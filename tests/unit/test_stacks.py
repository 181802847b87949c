"""Parsing of ring buffer records into samples of programs."""

from hypothesis import given
from hypothesis import strategies as st

from bpfskel import perf
from bpfstat.collectors.samples.stacks import ProgramAddresses, StackParser
from bpfstat.discover.listing import Listing
from bpfstat.model.program import Program
from tests.support.records import pack_record, pack_sample

KERNEL, JIT = 0xFFFFFFFF81000000, 0xFFFFFFFFC0000000
CODE = {1: ((JIT, JIT + 100), (JIT + 400, JIT + 500)), 2: ((JIT + 200, JIT + 300),)}
HELPER, CALL_SITE = KERNEL + 1, KERNEL + 2


def parse_program_ids(*records, addresses=None, link_register=False, frame_pointers=False):
    addresses = addresses or ProgramAddresses(Listing({}, CODE))
    samples, _ = StackParser(link_register, frame_pointers).parse(b"".join(records), addresses, 99)
    return samples.programs.tolist()


FRAMES = st.lists(st.integers(JIT - 50, JIT + 550) | st.just(HELPER), max_size=6)


@given(st.lists(FRAMES | st.none(), max_size=20))
def test_each_sample_is_attributed_to_its_innermost_program(stacks):
    def find_innermost_program(stack):
        owners = (
            i for address in stack for i in CODE for start, end in CODE[i] if start <= address < end
        )
        return next(owners, 0)

    lost = pack_record(2, JIT + 1, 5)
    records = [lost if stack is None else pack_sample(stack) for stack in stacks]
    assert parse_program_ids(*records) == [
        find_innermost_program(stack) for stack in stacks if stack is not None
    ]


def test_a_reused_address_is_attributed_to_its_program_at_the_sample_time():
    addresses = ProgramAddresses(Listing({}, CODE))
    old, new = Program(1, "", ""), Program(3, "", "")
    code = {2: CODE[2], 3: CODE[1]}
    addresses.update_programs(Listing({}, code, 99, [new], [old], changed_at={1: 10, 3: 20}))
    records = [pack_sample([JIT + 1], time_ns=timestamp) for timestamp in (5, 15, 25)]
    assert parse_program_ids(*records, addresses=addresses) == [1, 0, 3]
    addresses.update_programs(Listing({}, code, 99))
    assert parse_program_ids(*records, addresses=addresses) == [0, 0, 3]


def test_a_sample_newer_than_the_listing_is_deferred_to_the_next_listing():
    parser, addresses = StackParser(False, False), ProgramAddresses(Listing({}, CODE))
    data = pack_sample([JIT], time_ns=5) + pack_sample([JIT + 200], time_ns=15)
    assert parser.parse(data, addresses, until=10)[0].programs.tolist() == [1]
    assert parser.parse(b"", addresses, until=20)[0].programs.tolist() == [2]


def test_the_link_register_identifies_the_caller_of_a_leaf_function():
    assert parse_program_ids(
        pack_sample([HELPER, CALL_SITE, JIT], link_register=JIT + 200),
        pack_sample([JIT, CALL_SITE], link_register=JIT + 200),
        pack_sample([HELPER, JIT], link_register=HELPER),
        pack_sample([], link_register=0x1000),
        link_register=True,
    ) == [2, 1, 1, 0]


def test_with_frame_pointers_a_skipped_program_is_identified_by_its_call_site():
    skipped = pack_sample([HELPER, CALL_SITE, KERNEL + 3])
    in_caller = pack_sample([CALL_SITE, KERNEL + 3])
    in_prologue = pack_sample([JIT, KERNEL + 3])
    in_helper = pack_sample([HELPER, JIT + 200, CALL_SITE])
    stacks = skipped, in_helper, skipped, in_prologue, in_caller, skipped
    assert parse_program_ids(*stacks, frame_pointers=True) == [0, 2, 2, 1, 0, 2]
    assert parse_program_ids(*stacks) == [0, 2, 0, 1, 0, 0]


def test_throttling_is_reported_with_its_cpu_and_time():
    data = pack_record(perf.RECORD_THROTTLE, 5, 0, 0, 7, 5, 3)
    data += pack_record(perf.RECORD_UNTHROTTLE, 9, 0, 0, 7, 9, 3)
    addresses = ProgramAddresses(Listing({}, CODE))
    assert StackParser(False, False).parse(data, addresses, 99)[1] == [(3, 5, True), (3, 9, False)]
