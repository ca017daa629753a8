"""Each limit of the SDK's port is reached, and the port goes on serving."""

import socket
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import msgpack
import pytest

from tests.gateway.sdk_server.ports import (
    GREETING,
    HANDSHAKE,
    HELLO,
    PING,
    frame,
    frame_header,
    generate,
    limits_with,
    read_until,
    running_port,
    wait_until_dropped,
)
from tests.servers import until
from tokenbus_gateway.sdk_server.limits import PortLimits
from tokenbus_gateway.status import render_metrics

MIB = 1 << 20


@contextmanager
def allocates_less_than(max_bytes):
    tracemalloc.start()
    try:
        yield
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < max_bytes


def array_of(packed_entry, count):
    return b"\xdd" + count.to_bytes(4) + packed_entry * count


def generate_with_packed_prompt(packed_prompt):
    return msgpack.packb(generate(prompt=None))[:-1] + packed_prompt


def test_a_large_frame_without_a_lease_is_neither_kept_nor_unpacked(key_folder):
    empty_arrays = array_of(b"\x90", 16_000_000)
    with running_port(key_folder) as port:
        dealer = port.dealer(hello=False)
        with allocates_less_than(4 * MIB):
            error = dealer.exchange(empty_arrays)
            assert dealer.exchange(HELLO)["type"] == "welcome"
    assert error["code"] == "protocol"
    assert "the limit is 16384 (this connection has no lease)" in error["message"]


def test_a_frame_over_the_limit_is_refused_with_a_lease_too(key_folder):
    with running_port(key_folder) as port:
        dealer = port.dealer()
        assert "the limit is 88080384" in dealer.exchange(bytes(84 * MIB + 1))["message"]
        assert dealer.exchange(PING)["type"] == "pong"


def test_a_large_request_may_follow_its_hello_at_once(key_folder):
    with running_port(key_folder) as port:
        dealer = port.dealer(hello=False)
        dealer.send(HELLO)
        dealer.send(generate(prompt="a" * 3 * MIB))
        assert [dealer.receive()["type"] for _ in range(3)] == ["welcome", "opened", "piece"]
        assert port.table.tokenizer_inputs[0].prompt == "a" * 3 * MIB


def test_the_parts_of_a_message_do_not_add_up(key_folder):
    parts = [bytes(MIB)] * 60 + [msgpack.packb(generate())]
    with running_port(key_folder) as port:
        dealer = port.dealer()
        with allocates_less_than(12 * MIB):
            dealer.socket.send_multipart(parts)
            assert dealer.receive()["message"] == "not one frame of msgpack"
            assert dealer.exchange(PING)["type"] == "pong"
        assert not port.table.tokenizer_inputs


@pytest.mark.parametrize(
    ("packed_prompt", "cause"),
    [
        (array_of(b"\x90", 4_000_000), "limit of 524288 keys and values"),
        (array_of(array_of(b"\x90", 300_000), 13), "limit of 524288 keys and values"),
        (array_of(b"\x01", 4_000_000), "limit of 2097152 token ids"),
        (b"\x91" * 200 + b"\x01", "nested deeper"),
        (b"\xd6\xff\0\0\0\0", "extension types"),
    ],
    ids=["flat", "nested", "token ids", "deep", "timestamp"],
)
def test_a_request_is_counted_before_it_is_unpacked(packed_prompt, cause):
    command = generate_with_packed_prompt(packed_prompt)
    with running_port() as port:
        dealer = port.dealer()
        with allocates_less_than(32 * MIB):
            error = dealer.exchange(command)
    assert (error["id"], error["code"]) == (1, "invalid_request")
    assert cause in error["message"]


def test_the_largest_real_requests_are_within_the_limits():
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}] * 16384
    token_ids = list(range(200_000)) * 4
    with running_port() as port:
        for request in ({"chat": {"messages": messages}}, {"prompt": token_ids}):
            command = generate(**request, sampling={"truncate_prompt_tokens": 10})
            assert port.dealer().exchange(command)["type"] == "opened"


def test_unfinished_frames_are_bounded_over_all_connections():
    command = frame(generate(prompt="a" * MIB))
    with running_port(limits=limits_with("with_lease", max_total_inbound_bytes=3 * MIB // 2)) as port:
        older = port.tcp(HANDSHAKE + frame(HELLO) + command[:-1])
        read_until(older, b"welcome")
        newer = port.tcp(HANDSHAKE + frame(HELLO) + command[:-1])
        wait_until_dropped(older)
        newer.sendall(command[-1:])
        read_until(newer, b"piece")


def test_connections_without_a_lease_displace_only_each_other():
    with running_port(limits=limits_with("without_lease", max_connections=2)) as port:
        client = port.dealer()
        oldest = port.tcp()
        read_until(oldest, b"NULL")
        port.tcp()
        port.tcp()
        wait_until_dropped(oldest)
        assert client.exchange(PING)["type"] == "pong"
        port.assert_serves()


def test_a_hello_past_the_limit_on_leases_is_refused_until_a_client_leaves():
    with running_port(limits=limits_with("with_lease", max_connections=1)) as port:
        first = port.dealer()
        second = port.dealer(hello=False)
        assert second.exchange(HELLO)["code"] == "overloaded"
        assert first.exchange(HELLO)["type"] == "welcome"
        first.socket.close()
        until(lambda: second.exchange(HELLO)["type"] == "welcome")


def test_the_numbers_of_connections_leave_files_for_the_rest_of_the_gateway():
    limits = PortLimits().fitted_to(num_free_files=1024)
    assert limits.with_lease.max_connections == 768
    assert limits.without_lease.max_connections == 128
    assert PortLimits().fitted_to(num_free_files=1 << 20) == PortLimits()


@pytest.mark.parametrize("data", [b"", GREETING[:20], HANDSHAKE[:-1]], ids=["silent", "greeting", "ready"])
def test_a_stalled_handshake_is_dropped(data):
    with running_port(limits=PortLimits(handshake_seconds=0.05)) as port:
        wait_until_dropped(port.tcp(data))


def test_a_connection_that_gets_no_lease_is_dropped():
    with running_port(limits=PortLimits(no_lease_seconds=0.05)) as port:
        wait_until_dropped(port.tcp(HANDSHAKE + frame(PING)))


@pytest.mark.parametrize("data", [b"GET / HTTP/1.1\r\n\r\n", GREETING + frame_header(1 << 40), GREETING + frame(PING)])
def test_a_peer_that_does_not_speak_zeromq_is_dropped(data):
    with running_port(limits=PortLimits(handshake_seconds=600)) as port:
        wait_until_dropped(port.tcp(data))


def test_a_lease_that_runs_out_cancels_its_requests_and_no_others():
    with running_port(finishes=False, limits=PortLimits(lease_seconds=1)) as port:
        active = port.dealer()
        silent = port.dealer()
        for dealer, prompt in ((active, "active"), (silent, "silent")):
            assert dealer.exchange(generate(prompt=prompt))["type"] == "opened"
            assert dealer.receive()["type"] == "piece"
        while len(port.table.requests) == 2:
            assert active.exchange(PING)["type"] == "pong"
        assert [request.inputs.prompt for request in port.table.requests] == ["active"]
        assert silent.exchange(PING)["code"] == "no_lease"


def test_a_disconnect_cancels_its_requests(key_folder):
    with running_port(key_folder, finishes=False, limits=PortLimits(lease_seconds=600)) as port:
        dealer = port.dealer()
        assert dealer.exchange(generate())["type"] == "opened"
        dealer.socket.close()
        until(lambda: not port.table.requests)


def open_unread_stream(port):
    """Return a client whose libzmq takes almost nothing off the wire, and the attempt of its open request."""
    dealer = port.dealer(rcvhwm=1, rcvbuf=1 << 16)
    assert dealer.exchange(generate())["type"] == "opened"
    assert dealer.receive()["type"] == "piece"
    return dealer, list(port.table.requests)[-1].route.attempt


def send_large_tokens(port, attempt, texts):
    for text in texts:
        port.call(lambda text=text: port.table.send_token(attempt, text))


@pytest.mark.parametrize("limit_name", ["max_unread_bytes", "max_total_unread_bytes"])
def test_a_client_that_does_not_read_loses_its_requests(key_folder, limit_name):
    with running_port(key_folder, finishes=False, limits=limits_with("with_lease", **{limit_name: MIB})) as port:
        _, attempt = open_unread_stream(port)
        open_unread_stream(port)
        _, bystander = port.table.requests
        send_large_tokens(port, attempt, ["x" * MIB] * 24)
        port.call(lambda: None)
        assert list(port.table.requests) == [bystander]


def test_a_slow_reader_within_the_limit_gets_every_piece_in_order(key_folder):
    texts = [f"{index:8}" * (MIB // 16) for index in range(40)]
    with running_port(key_folder, finishes=False) as port:
        dealer, attempt = open_unread_stream(port)
        send_large_tokens(port, attempt, texts)
        assert all(dealer.receive()["text"] == text for text in texts)
        assert dealer.exchange(PING)["type"] == "pong"


def test_a_peer_that_half_closes_with_unread_replies_is_let_go():
    with running_port(finishes=False, limits=PortLimits(lease_seconds=600)) as port:
        peer = port.tcp(HANDSHAKE + frame(HELLO) + frame(generate()))
        read_until(peer, b"piece")
        (request,) = port.table.requests
        send_large_tokens(port, request.route.attempt, ["x" * MIB] * 24)
        peer.shutdown(socket.SHUT_WR)
        until(lambda: not port.table.requests)


def test_a_bad_traceparent_fails_its_request_and_not_the_connection():
    with running_port() as port:
        dealer = port.dealer()
        for traceparent in ("0" * 257, 5):
            error = dealer.exchange(generate() | {"traceparent": traceparent})
            assert (error["id"], error["code"]) == (1, "invalid_request")
            assert "traceparent" in error["message"]


def test_replies_that_are_under_way_at_shutdown_still_arrive():
    limits = PortLimits(linger_seconds=600)
    with running_port(finishes=False, limits=limits) as port, ThreadPoolExecutor(1) as threads:
        peer = port.tcp(HANDSHAKE + frame(HELLO) + frame(generate()))
        read_until(peer, b"piece")
        (request,) = port.table.requests
        send_large_tokens(port, request.route.attempt, ["x" * MIB] * 8 + ["the end"])
        stopping = threads.submit(port.stop)
        assert b"the end" in peer.makefile("rb").read()
        stopping.result()


def test_a_client_that_does_not_read_cannot_hold_up_the_shutdown():
    with running_port(finishes=False, limits=PortLimits(linger_seconds=0.05)) as port:
        _, attempt = open_unread_stream(port)
        send_large_tokens(port, attempt, ["x" * MIB] * 24)
        port.stop()
        assert not port.table.requests


@pytest.mark.parametrize(
    ("request_fields", "code"),
    [
        ({"prompt": "a", "sampling": {"top_p": 2}}, "invalid_request"),
        ({"prompt": "a" * 5 * MIB}, "too_large"),
        ({"prompt": "a", "model": "other"}, "unknown_model"),
    ],
    ids=["field", "size", "admission"],
)
def test_a_refused_request_is_counted_once(request_fields, code):
    with running_port() as port:
        assert port.dealer().exchange(generate(**request_fields))["code"] == code
        metrics = render_metrics(port.table).decode()
    assert f'tokenbus_requests_total{{outcome="{code}"}} 1.0' in metrics
