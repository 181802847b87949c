"""Message framing on a stream socket, and request encoding."""

import socket
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bpfstat.config import client_limits
from bpfstat.errors import UserError
from bpfstat.ipc import protocol, wire
from bpfstat.ipc.connection import Connection, OversizeError
from tests.support.clients import frame_message

MAX_BYTES = 50
MESSAGES = st.lists(st.binary(max_size=MAX_BYTES), max_size=5)
COUNTS = st.integers(0, 2**63 - 1)
TEXTS = st.text() | st.sampled_from(["all", "7", "a*", "cycles", "{cs,faults}", "cpu == 1"])
QUERIES = st.builds(
    protocol.Query,
    **dict.fromkeys(("select", "events", "exclude"), st.lists(TEXTS, max_size=2).map(tuple)),
    **dict.fromkeys(("profile_stacks", "max_programs", "max_maps"), COUNTS),
    **dict.fromkeys(("all_programs", "maps", "dry_run", "raw", "labels"), st.booleans()),
    filters=st.dictionaries(st.sampled_from(["filter", "b"]), TEXTS),
    scale=st.none() | st.tuples(st.integers(1, 10**15), st.integers(0, 10**15)),
    cpus=st.none() | st.frozensets(COUNTS),
    retention=st.floats(min_value=0),
)
REQUESTS = st.one_of(
    st.builds(protocol.Add, QUERIES, st.booleans()),
    st.builds(protocol.Enable, COUNTS, st.booleans()),
    *(st.builds(request_type, COUNTS) for request_type in (protocol.Remove, protocol.TakeSnapshot)),
    *map(st.builds, (protocol.Collect, protocol.FindLabels)),
)


def receive_messages(chunks):
    """Return the messages received from `chunks`, and the type of the final error."""
    receiver_stream, sender_stream = socket.socketpair()
    receiver_stream.setblocking(False)
    messages = []
    with (
        Connection(receiver_stream, MAX_BYTES) as connection,
        sender_stream,
        pytest.raises(ConnectionError) as error,
    ):
        for chunk in chunks:
            sender_stream.sendall(chunk)
            messages += iter(connection.receive, None)
        sender_stream.close()
        connection.receive()
    return messages, error.type


@given(MESSAGES, st.integers(1, 60), st.integers(0, 300))
def test_complete_messages_are_received_for_any_chunk_size_and_truncation(
    messages, chunk_size, length
):
    stream = b"".join(map(frame_message, messages))[:length]
    end_offsets = [
        sum(len(frame_message(message)) for message in messages[: n + 1])
        for n in range(len(messages))
    ]
    expected = [
        message for message, end in zip(messages, end_offsets, strict=True) if end <= length
    ]
    chunks = [stream[start : start + chunk_size] for start in range(0, len(stream), chunk_size)]
    assert receive_messages(chunks) == (expected, ConnectionResetError)


@given(MESSAGES, st.integers(MAX_BYTES + 1, 2**32 - 1))
def test_an_oversized_message_is_refused_by_its_header(messages, length):
    assert receive_messages([*map(frame_message, messages), length.to_bytes(4)]) == (
        messages,
        OversizeError,
    )


def test_data_beyond_the_socket_buffer_is_sent_later():
    message, streams = bytes(range(256)) * 20_000, socket.socketpair()
    for stream in streams:
        stream.setblocking(False)
    with Connection(streams[0], 0) as sender, Connection(streams[1], len(message)) as receiver:
        sender.send(message)
        assert sender.is_sending
        while (received := receiver.receive()) is None:
            sender.flush()
    assert (received, sender.is_sending) == (message, False)


@given(REQUESTS, st.data())
def test_a_request_round_trips_and_any_truncation_is_rejected(request, data):
    message = protocol.REQUESTS.encode(request)
    assert protocol.REQUESTS.decode(message) == request
    with pytest.raises(wire.WireError):
        protocol.REQUESTS.decode(message[: data.draw(st.integers(0, len(message) - 1))])


@given(QUERIES)
def test_any_query_is_refused_or_stays_within_the_limits(query):
    with suppress(UserError):
        measurement = protocol.decode_query(query, forbidden=())
        assert (measurement.functions, measurement.is_client) == ((), True)
        assert measurement.max_programs <= client_limits.MAX_PROGRAMS
        assert measurement.profile_stacks <= client_limits.MAX_STACKS
