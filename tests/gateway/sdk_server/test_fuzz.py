"""Seeded fuzzing of the SDK's port, from its bytes to its commands."""

from contextlib import suppress

import msgpack
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.gateway.sdk_server.ports import GREETING, HANDSHAKE, HELLO, PING, running_port
from tokenbus_common.protocol.request import Chat, InferenceRequest, SamplingParams, StructuredOutputs
from tokenbus_gateway.sdk_server.transport import zmtp
from tokenbus_gateway.sdk_server.transport.curve import CurveMechanism
from tokenbus_gateway.sdk_server.transport.reader import Message, MessageReader, Progress, Rejected
from tokenbus_gateway.sdk_server.unpacking import UnpackError, unpack

MAX_FRAME_BYTES = 300

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)

integers = st.integers(-(2**63), 2**64 - 1)
scalars = st.none() | st.booleans() | st.integers(-2, 300) | integers | st.floats() | st.text() | st.binary()
values = st.recursive(
    scalars,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(scalars, inner, max_size=4),
    max_leaves=8,
)


def some_fields_of(model, field_values=values):
    return st.dictionaries(st.sampled_from(list(model.model_fields)), field_values, max_size=2)


def with_odd_fields(valid, odd_fields):
    return odd_fields.map(lambda fields: valid | fields)


valid_chat = {"messages": [{"role": "user", "content": "a"}]}
samplings = some_fields_of(SamplingParams) | st.fixed_dictionaries(
    {"structured_outputs": some_fields_of(StructuredOutputs)}
)
requests = st.one_of(
    with_odd_fields({"prompt": "a"}, some_fields_of(InferenceRequest)),
    st.fixed_dictionaries({"prompt": st.just("a"), "sampling": samplings}),
    st.fixed_dictionaries({"chat": with_odd_fields(valid_chat, some_fields_of(Chat))}),
    values,
)
generates = st.fixed_dictionaries(
    {"type": st.just("generate"), "id": integers, "request": requests},
    optional={"traceparent": st.text(), "model_digest": st.text(), "prompt_time": st.text()},
)
other_commands = st.fixed_dictionaries(
    {"type": st.sampled_from(["hello", "cancel", "generate"]) | values},
    optional={"id": values, "version": st.just(1) | values, "api_key": values, "request": requests},
)


@st.composite
def mutated(draw, originals):
    data = bytearray(draw(originals))
    for _ in range(draw(st.integers(0, 3))):
        position = draw(st.integers(0, len(data)))
        data[position : position + draw(st.integers(0, 2))] = draw(st.binary(max_size=2))
    return bytes(data)


@pytest.fixture(scope="module")
def port():
    with running_port() as port:
        yield port


@seeded
@given(st.lists(mutated((generates | other_commands).map(msgpack.packb)) | generates.map(msgpack.packb), max_size=3))
def test_no_command_ends_the_connection_or_leaves_a_request_open(port, frames):
    dealer = port.dealer()
    for frame in frames:
        dealer.send(frame)
    last_id = 12345678
    dealer.send({"type": "generate", "id": last_id, "request": {"prompt": "a"}})
    reply = dealer.receive()
    while (reply["type"], reply.get("id")) != ("piece", last_id):
        assert reply.get("code") != "internal"
        reply = dealer.receive()
    assert not port.table.requests
    dealer.socket.close()


long_integer_lists = st.builds(
    lambda head, count, tail: head * count + tail,
    st.lists(integers | st.integers(0, 70000), min_size=1, max_size=4),
    st.integers(0, 300),
    st.lists(values, max_size=2),
)


@seeded
@given(values | long_integer_lists | st.lists(long_integer_lists, max_size=3))
def test_counting_changes_no_value(value):
    packed = msgpack.packb(value)
    assert msgpack.packb(unpack(packed)) == packed


@seeded
@given(st.binary() | mutated((values | long_integer_lists).map(msgpack.packb)))
def test_broken_msgpack_raises_only_its_own_error(packed):
    with suppress(UnpackError):
        unpack(packed)


def read_in_chunks(mechanism, data, chunk_size):
    reader = MessageReader(mechanism)
    events = []
    for start in range(0, len(data), chunk_size):
        reader.buffer += data[start : start + chunk_size]
        events += iter(lambda: reader.next_event(MAX_FRAME_BYTES), Progress.NEEDS_BYTES)
        assert len(reader.buffer) < 9 + MAX_FRAME_BYTES + mechanism.overhead_bytes
    return events


def wire_bytes(parts):
    """A message as the specification lays it out, written without the port's own code."""
    data = b""
    for index, part in enumerate(parts):
        has_more = index < len(parts) - 1
        is_long = len(part) > 255 or len(part) % 2 == 1  # A short frame may have a long header too.
        data += bytes([has_more + 2 * is_long]) + len(part).to_bytes(8 if is_long else 1) + part
    return data


parts = st.binary(max_size=8) | st.integers(250, 350).map(bytes)
messages = st.lists(st.lists(parts, min_size=1, max_size=3), max_size=6)


@seeded
@given(messages, st.integers(1, 500))
def test_exactly_the_small_single_frames_are_delivered_however_the_bytes_arrive(sent, chunk_size):
    events = read_in_chunks(zmtp.NullMechanism(), HANDSHAKE + b"".join(map(wire_bytes, sent)), chunk_size)
    acceptable = [parts[0] for parts in sent if len(parts) == 1 and len(parts[0]) <= MAX_FRAME_BYTES]
    assert [event.body for event in events if isinstance(event, Message)] == acceptable
    assert sum(isinstance(event, Rejected) for event in events) >= len(sent) - len(acceptable)


@seeded
@given(
    mutated(st.just(HANDSHAKE + wire_bytes([msgpack.packb(HELLO)]) + wire_bytes([msgpack.packb(PING)]))), st.binary()
)
def test_broken_zmtp_raises_only_its_own_error(start, rest):
    with suppress(zmtp.ZmtpError):
        read_in_chunks(zmtp.NullMechanism(), start + rest, chunk_size=16)


@seeded
@given(mutated(st.binary(min_size=192, max_size=192).map(lambda rest: b"\x05HELLO\x01\x00" + rest)))
def test_no_made_up_hello_passes_the_encrypted_handshake(hello):
    data = GREETING.replace(b"NULL\0", b"CURVE") + wire_bytes([hello])
    with pytest.raises(zmtp.ZmtpError):
        read_in_chunks(CurveMechanism(b"k" * 32), data, chunk_size=500)
