"""The wire format of snapshots."""

import dataclasses
import enum
import types
import typing
from collections.abc import Mapping

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import msgpack

from bpfstat import __version__
from bpfstat.ipc import wire
from bpfstat.limits import MAX_MESSAGE_BYTES
from bpfstat.model.counters import RUNS, SAMPLES, Method
from bpfstat.model.program import Program
from bpfstat.model.snapshot import Identity, ProgramStatus, Row, Snapshot, Sources


def build_strategy(value_type):
    """Derive a strategy from a type, filling every field, so that new fields are tested too."""
    origin, arguments = typing.get_origin(value_type), typing.get_args(value_type)
    parts = [build_strategy(argument) for argument in arguments if argument is not ...]
    if origin in (types.UnionType, typing.Union):
        return st.one_of(parts)
    if origin in (Mapping, dict):
        return st.dictionaries(*parts, max_size=2)
    if origin is tuple and ... not in arguments:
        return st.tuples(*parts)
    if origin:
        return st.lists(*parts, max_size=2).map(origin)
    if dataclasses.is_dataclass(value_type) or hasattr(value_type, "_fields"):
        fields = {name: build_strategy(t) for name, t in typing.get_type_hints(value_type).items()}
        return st.builds(value_type, **fields)
    scalars = {int: st.integers(-(2**63), 2**64 - 1), float: st.floats(allow_nan=False)}
    return scalars[value_type] if value_type in scalars else st.from_type(value_type)


def make_snapshot(name="lb", counters=None, **program):
    status = ProgramStatus(Program(1, name, "xdp", **program), Sources(Method.KERNEL, None))
    return Snapshot(rows=(Row(Identity(1, name, "xdp"), (status,), counters or {SAMPLES: 3}),))


@settings(derandomize=True, deadline=None, max_examples=50)
@given(build_strategy(Snapshot))
def test_any_snapshot_round_trips(original):
    assert wire.SNAPSHOTS.decode(wire.SNAPSHOTS.encode(original)) == original


def test_numpy_scalars_and_other_mappings_are_encoded():
    counters = types.MappingProxyType({RUNS: numpy.uint64(7), SAMPLES: numpy.float64(0.5)})
    message = wire.SNAPSHOTS.encode(make_snapshot(counters=counters))
    assert wire.SNAPSHOTS.decode(message).rows[0].counters == dict(counters)


def test_invalid_utf8_bytes_are_escaped():
    assert wire.SNAPSHOTS.decode(wire.SNAPSHOTS.encode(make_snapshot("é\udcff"))) == make_snapshot(
        r"é\udcff"
    )


def test_the_checksum_depends_on_nested_names_types_and_enum_values():
    def compute_checksum(name="a", value_type=int, values="X Y"):
        fields = [(name, value_type | None), ("e", enum.StrEnum("E", values))]
        inner = typing.NamedTuple("Inner", fields)
        return wire.compute_checksum(
            dataclasses.make_dataclass("Outer", [("rows", tuple[inner, ...])])
        )

    assert compute_checksum() == compute_checksum()
    assert (
        len(
            {
                compute_checksum(),
                compute_checksum(name="b"),
                compute_checksum(value_type=str),
                compute_checksum(values="X Y Z"),
            }
        )
        == 4
    )


@pytest.mark.parametrize(
    ("version", "expected"), [("9.9\x1b", r"is bpfstat 9.9\\x1b"), (__version__, "another build")]
)
def test_another_schema_is_refused_with_both_versions(version, expected):
    message = wire.MAGIC + msgpack.encode((version, wire.compute_checksum(Snapshot) ^ 1, {}))
    with pytest.raises(
        wire.WireError, match=f"{expected}.*{__version__}.*install the same version"
    ):
        wire.SNAPSHOTS.decode(message)


def test_every_truncation_is_refused():
    message = wire.SNAPSHOTS.encode(make_snapshot())
    for length in range(len(message)):
        with pytest.raises(wire.WireError, match=r"truncated|not from bpfstat"):
            wire.SNAPSHOTS.decode(message[:length])


@settings(derandomize=True, max_examples=300)
@given(
    st.integers(0, len(wire.SNAPSHOTS.encode(make_snapshot())) - 1),
    st.binary(min_size=1, max_size=4),
)
def test_a_corrupt_message_gives_a_snapshot_or_a_printable_error(offset, corrupt_bytes):
    message = bytearray(wire.SNAPSHOTS.encode(make_snapshot()))
    message[offset : offset + len(corrupt_bytes)] = corrupt_bytes
    try:
        assert isinstance(wire.SNAPSHOTS.decode(bytes(message)), Snapshot)
    except wire.WireError as error:
        assert str(error).isprintable()


def test_a_message_over_the_limit_is_refused():
    with pytest.raises(wire.WireError, match="over 64 MiB; give the daemon --group-by name"):
        wire.SNAPSHOTS.decode(wire.MAGIC + bytes(MAX_MESSAGE_BYTES))
