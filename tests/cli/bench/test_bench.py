"""`tokenbus bench` against mock servers and a real one."""

import json
import os
import random
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib import import_module
from itertools import groupby, pairwise
from statistics import mean, stdev

import msgpack
import pytest
import zmq

from tests.servers import free_ports
from tokenbus_cli.bench import run
from tokenbus_cli.bench.clients.interface import Reply
from tokenbus_cli.bench.figures import summarize
from tokenbus_cli.bench.load import LOADS, Job, Load
from tokenbus_cli.bench.report import files
from tokenbus_cli.main import main
from tokenbus_common.errors import FatalError

SMALL = "--requests 4 --concurrency 1 --prompt-tokens 3 --reply-tokens 5 --rounds 1"


def stream(body, tokens=None, finish_reason="length", usage=True):
    """The events as llama.cpp sends them: a chat opens with its role, and a reply closes with no text."""
    tokens = tokens or body["max_tokens"]
    if "messages" in body:
        choices = [{"delta": {"role": "assistant", "content": None}}]
        choices += [{"delta": {"content": "é"}}] * tokens
        choices += [{"delta": {}, "finish_reason": finish_reason}]
    else:
        choices = [{"text": "é"}] * tokens
        choices += [{"text": "", "finish_reason": finish_reason}]
    events = [{"choices": [choice]} for choice in choices]
    if usage:
        events.append({"choices": [], "usage": {"completion_tokens": tokens}})
    return events


def measured(body):
    return body["max_tokens"] != 8  # the warm-up's


class Handler(BaseHTTPRequestHandler):
    """HTTP/1.0, so a body ends with its connection, which serves no second request."""

    def do_GET(self):
        self.send(200 if self.path == "/v1/models" else 404, b'{"data": [{"id": "listed"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.seen.append({**body, "path": self.path, "key": self.headers["Authorization"]})
        events = self.server.answer(body)
        if isinstance(events, int):  # a status
            return self.send(events, b"no \x1b[2J room")
        lines = [": alive", *(f"data: {json.dumps(event, ensure_ascii=False)}" for event in events), "data: [DONE]", ""]
        return self.send(200, "\r\n\r\n".join(lines).encode())

    def send(self, status, content):
        with suppress(OSError):
            self.send_response(status)
            self.end_headers()
            for start in range(0, len(content), 131):  # so that events arrive in parts
                self.wfile.write(content[start : start + 131])

    def log_message(self, *_):
        pass


class Mock(ThreadingHTTPServer):
    request_queue_size = 256


@pytest.fixture
def mock():
    def start(answer=stream):
        server = stack.enter_context(Mock(("127.0.0.1", 0), Handler))
        server.answer = answer
        server.seen = []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.002], daemon=True).start()
        stack.callback(server.shutdown)
        return server

    with ExitStack() as stack:
        yield start


@pytest.fixture
def bench(monkeypatch, capsys, tmp_path):
    """Runs the command, for its exit status or message, its output and its JSON."""

    def call(flags, *more):
        report = tmp_path / "report.json"
        monkeypatch.setattr(sys, "argv", ["tokenbus", "bench", *flags.split(), *more, "--json", str(report)])
        ending = None
        try:
            main()
        except SystemExit as error:
            ending = error.code
        return ending, capsys.readouterr(), json.loads(report.read_text()) if report.exists() else None

    return call


def figures(report, server="a", load="custom"):
    return report["loads"][load]["servers"][server]


def test_servers_take_turns_on_the_same_requests(mock, bench):
    turns = []
    a, b = (mock(lambda body, name=name: turns.extend(name * measured(body)) or stream(body)) for name in "ab")
    sizes = "--requests 3 --concurrency 1 --prompt-tokens 2-6 --reply-tokens 2-7 --common-prefix 4 --token-ids 10-999"
    ending, output, report = bench(f"a={a.url} b={b.url}/v1/ {sizes} --rounds 2 --warm-up-rounds 1")
    assert (ending, output.err) == (None, "")
    assert [name for name, _ in groupby(turns)] == list("ababab")
    assert a.seen == b.seen
    sent = list(filter(measured, a.seen))
    assert {(body["path"], body["model"], body["temperature"], body["ignore_eos"]) for body in sent} == {
        ("/v1/completions", "listed", 0, True)
    }
    assert len({tuple(body["prompt"][:4]) for body in sent}) == 3  # a prefix for each round
    assert all(
        6 <= len(body["prompt"]) <= 10 and 10 <= min(body["prompt"]) <= max(body["prompt"]) <= 999 for body in sent
    )
    assert (
        figures(report, "b")["tokens"] == figures(report, "b")["pieces"] == sum(body["max_tokens"] for body in sent[3:])
    )
    assert f"{figures(report, 'b')['ratio']:.2f}" in output.out


def test_only_a_seed_repeats_the_prompts(mock, bench):
    server = mock()
    prompts = []
    for seed in ("--seed 1", "--seed 1", "", ""):
        bench(f"{server.url} {SMALL} {seed}")
        prompts.append(tuple(server.seen[-1]["prompt"]))
    assert prompts[0] == prompts[1]
    assert len(set(prompts)) == 3


@pytest.mark.parametrize(("pace", "count"), [("--concurrency 101", 101), ("--rate 100000", 12)])
def test_no_pool_caps_the_open_requests(mock, bench, pace, count):
    all_open = threading.Barrier(count, timeout=30)
    server = mock(lambda body: (measured(body) and all_open.wait(), stream(body))[1])
    _, _, report = bench(f"a={server.url} {pace} --requests {count} --reply-tokens 1 --rounds 1")
    assert (figures(report)["answered"], figures(report)["gap_ms"]) == (count, None)


def test_each_turn_of_a_conversation_extends_the_one_before(mock, bench, monkeypatch):
    small = replace(LOADS["agents"], requests=6, concurrency=2, turns=3, reply_tokens=(5, 5), max_pause=0.01)
    monkeypatch.setitem(LOADS, "agents", small)
    server = mock()
    bench(f"{server.url} --loads agents --rounds 1")
    prompts = [body["prompt"] for body in server.seen if measured(body)]
    for start in {tuple(prompt[:700]) for prompt in prompts}:
        first, second, third = [prompt for prompt in prompts if tuple(prompt[:700]) == start]
        assert (len(first), len(second), len(third)) == (700, 1000, 1300)
        assert third[:1000] == second
    assert len(prompts) == 6


def test_arrivals_are_poisson():
    jobs = Load(3000, None, (1, 1), (1, 1), rate=50).jobs(random.Random(0))
    gaps = [later.due - earlier.due for earlier, later in pairwise(jobs)]
    assert (mean(gaps), stdev(gaps)) == pytest.approx((1 / 50, 1 / 50), rel=0.1)


def test_speeds_are_medians_and_ratios_leave_out_bad_rounds():
    def turn(seconds, fails=False):
        done = run.Run(seconds=seconds)
        done.add_reply(Job([1], 4), Reply([10.5, 10.6, 10.8, 11.1], "length", 4), 10.0, allow_eos=False)
        if fails:
            done.add_failure("no")
        return done

    runs = {"a": [turn(4), turn(2), turn(1), turn(1)], "b": [turn(1), turn(1), turn(2), turn(0.1, fails=True)]}
    a, b = summarize(None, runs).servers.values()
    assert (a.tokens_per_second, a.requests_per_second, a.ratio, b.ratio) == (3, 0.75, 1, 2)
    assert (a.first_token_ms.p50, a.gap_ms.p50, a.gap_ms.p99) == pytest.approx((500, 200, 300))


def test_bad_replies_are_counted_and_shown_but_not_measured(mock, bench):
    def answer(body):
        error = {"error": {"message": "out of memory"}}
        whole = stream(body)
        ways = [503, whole[:2], [*whole[:2], error], [[]], stream(body, 2, "stop"), stream(body, 6), whole]
        return ways[sum(map(measured, server.seen)) - 1] if measured(body) else whole

    server = mock(answer)
    ending, output, report = bench(f"a={server.url} {SMALL.replace('4', '7')}")
    assert "6 requests failed or had the wrong length" in ending
    assert [figures(report)[name] for name in ("failed", "wrong_length", "tokens", "ratio")] == [4, 2, 5, None]
    for problem in ("HTTP 503 no [2J room", "broke off", "out of memory", "OpenAI format", "too short", "too long"):
        assert problem in output.out


def test_a_request_that_hangs_fails(mock, bench):
    over = threading.Event()
    server = mock(lambda body: over.wait(30) and [])
    assert "fails the warm-up: not complete after 0.01 s" in bench(f"{server.url} --timeout 0.01")[0]
    over.set()


@pytest.mark.parametrize(("prompts", "route"), [("text", "completions"), ("chat", "chat/completions")])
def test_a_server_with_no_token_ids_ignore_eos_or_usage(mock, bench, prompts, route):
    server = mock(lambda body: stream(body, 3, "stop", usage=False))
    fields = '{"temperature": 0.8, "top_p": 0.9, "stream_options": null}'
    ending, output, report = bench(f"a={server.url} {SMALL} --prompts {prompts} --allow-eos --fields", fields)
    last = server.seen[-1]
    assert (ending, last["path"], last["temperature"], last["top_p"]) == (None, f"/v1/{route}", 0.8, 0.9)
    assert not last.keys() & {"ignore_eos", "stream_options"}
    assert len((last.get("prompt") or last["messages"][0]["content"]).splitlines()[0].split()) == 3
    assert figures(report)["tokens"] == 12
    assert "4 of 4 replies ended early" in output.out
    assert "4 replies had no usage" in output.out


def test_a_key_or_a_model_can_be_for_one_server(mock, bench):
    a = mock()
    b = mock()
    _, _, report = bench(f"a={a.url} b={b.url}/api {SMALL} --api-key a=secret= --model all --model b=own")
    assert [(server.seen[-1]["key"], server.seen[-1]["model"]) for server in (a, b)] == [
        ("Bearer secret=", "all"),
        (None, "own"),
    ]
    assert "secret" not in json.dumps(report)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("127.0.0.1:1", "NAME=URL"),
        ("http://127.0.0.1:99999", "out of range"),
        ("a=URL a=URL", "one name"),
        ("URL --loads solo,huge", "choose from"),
        ("URL --loads solo --requests 3", "no --requests"),
        ("URL --rate 1 --concurrency 1", "not both"),
        ("URL --requests 2 --concurrency 3", "never reached"),
        ("URL --rounds 0", "--rounds 0"),
        ("URL --reply-tokens 9-3", "LEAST-MOST"),
        ("URL --requests 1000000", "the limit is"),
        ("URL --prompts chat --token-ids 1-9", "no effect"),
        ("URL --fields {", "not JSON"),
        ('URL --fields {"max_tokens":1}', "--reply-tokens"),
        ("URL --api-key b=key", "the names are"),
        ("URL --server-key sdk.pub", "tcp://"),
        ("URL --title words", "--plot"),
        ("URL --plot no/folder.png", "cannot write"),
        ("URL --plot plot.doc", ".svg"),
        ("URL --plot plot.png", "pip install matplotlib"),
        ("URL/elsewhere", "HTTP 404"),
        ("URL http://CLOSED", "Connection refused"),
        ("URL tcp://CLOSED", "nothing listens"),
    ],
)
def test_a_bad_flag_or_address_is_an_error_before_any_load(mock, bench, monkeypatch, flags, cause):
    monkeypatch.setattr(files, "find_spec", lambda _: None)
    server = mock()
    closed = f"127.0.0.1:{free_ports(1)[0]}"
    ending, output, report = bench(flags.replace("URL", server.url).replace("CLOSED", closed))
    assert cause in f"{ending} {output.err}"
    assert (bool(ending), report, server.seen) == (True, None, [])


def test_ctrl_c_keeps_the_loads_that_are_done(mock, bench):
    over = threading.Event()

    def answer(body):
        if len(body["prompt"]) == 2048:
            os.kill(os.getpid(), signal.SIGINT)
            over.wait(30)
        return stream(body)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    ending, _, report = bench(f"{mock(answer).url} --loads solo,long --rounds 1")
    signal.signal(signal.SIGINT, before)
    over.set()
    assert (ending, list(report["loads"]), report["complete"]) == (130, ["solo"], False)


def test_the_plot_names_the_servers_and_their_bad_replies(mock, bench, tmp_path):
    good = mock()
    bad = mock(lambda body: 500 if measured(body) else stream(body))
    plot = tmp_path / "plot.svg"
    bench(f"first={good.url} second={bad.url} {SMALL} --plot {plot} --title $1_$")
    for text in ("first", "second", "custom", "4 bad replies", "$1_$"):
        assert f"<!-- {text} -->" in plot.read_text()


def test_the_sdk_port_s_errors_and_its_loss_are_failures():
    def serve():
        with socket:
            for replies in (
                [{"type": "welcome"}],
                [{"type": "error", "id": 0, "code": "overloaded", "message": "full"}],
            ):
                while msgpack.unpackb((frames := socket.recv_multipart())[1])["type"] == "ping":
                    pass
                socket.send_multipart([frames[0], msgpack.packb(replies)])
            socket.recv_multipart()

    with zmq.Context() as context:
        socket = context.socket(zmq.ROUTER)
        socket.rcvtimeo = 30_000
        port = socket.bind_to_random_port("tcp://127.0.0.1")
        threading.Thread(target=serve, daemon=True).start()
        with pytest.raises(FatalError, match="'overloaded: full': 1, 'the connection broke': 1"):
            run.run_load(f"tcp://127.0.0.1:{port}", Load(2, 1, (1, 1), (1, 1)))


@pytest.mark.slow
def test_both_ports_of_a_real_server(real_server):
    for url in (real_server.url, real_server.sdk):
        done = run.run_load(url, Load(2, 2, (3, 3), (3, 3)))
        assert (done.answered, done.tokens, done.prompt_tokens) == (2, 6, 6)


def test_no_other_command_imports_it(monkeypatch, tmp_path):
    for name in [name for name in sys.modules if name.startswith("tokenbus_cli")]:
        monkeypatch.delitem(sys.modules, name)
    app = import_module("tokenbus_cli.main").app
    app(["--help"])
    app(["keygen", str(tmp_path)])
    assert "tokenbus_cli.bench" not in sys.modules
