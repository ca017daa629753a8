"""A scripted gateway. It serves the real page with its real headers, and whatever state and replies a test sets."""

import json
import queue
import socket
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tokenbus_gateway.http.routes.page import FILES_BY_PATH, HEADERS, MEDIA_TYPES

ROLES = ["gateway", "tokenizer", "scheduler", "worker", "detokenizer"]
BREAK_OFF = object()  # in a stream: the connection closes with no further event


def member(role, pid, **fields):
    return {"role": role, "id": f"{role}-{pid}", "host": "node", "pid": pid, "running": 0, **fields}


def model(name, task="generate", first_pid=100, **fields):
    members = [member(role, first_pid + index) for index, role in enumerate(ROLES)]
    return {"name": name, "task": task, "serving": True, "adapters": [], "members": members, "waiting": 0, **fields}


def error_body(message, code):
    return {"error": {"message": message, "code": code}}


class Stream:
    """A reply that the test feeds while the page reads it."""

    def __init__(self):
        self.events = queue.SimpleQueue()
        self._num_tokens = 0

    def say(self, content="", num_tokens=1, finish_reason=None, **delta):
        self._num_tokens += num_tokens
        choice = {"delta": {"content": content, **delta}, "finish_reason": finish_reason}
        self.events.put({"choices": [choice], "usage": {"completion_tokens": self._num_tokens}})
        return self

    def finish(self, reason="stop"):
        self.say(num_tokens=0, finish_reason=reason)
        self.events.put({"choices": [], "usage": {"completion_tokens": self._num_tokens}})
        self.break_off()

    def fail(self, message):
        self.events.put(error_body(message, "unavailable"))
        self.break_off()

    def break_off(self):
        self.events.put(BREAK_OFF)


class MockServer:
    def __init__(self):
        self.models = [model("small")]
        self.vision_models = set()
        self.load = {"running": 0, "waiting": 0, "blocks": {"used": 0, "cached": 0, "total": 100}}
        self.metrics = lambda: {"generation_tokens_total": 0}
        self.key = None
        self.is_draining = False
        self.proxy_status = None  # If set, a proxy answers in the gateway's place.
        self.answering = threading.Event()  # Clear it, and the server hangs.
        self.answering.set()
        self.replies = []  # for the next chat requests: a Stream, or a status and a body
        self.chat_bodies = []
        self.paths = []
        self._streams = []
        self.port = 0
        self.start()

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}/"

    def start(self):
        self._server = _Server(("127.0.0.1", self.port), _Handler)
        self._server.mock = self
        self.port = self._server.server_port
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()

    def stop(self):
        self._server.shutdown()
        self._server.server_close()
        self.answering.set()
        for stream in self._streams:
            stream.break_off()

    def stream(self):
        stream = Stream()
        self._streams.append(stream)
        self.replies.append(stream)
        return stream

    def refuse(self, status, message, code):
        self.replies.append((status, error_body(message, code)))

    def status(self):
        members = [each for served in self.models for each in served["members"]] or [member("gateway", 100)]
        return {**self.load, "members": members, "models": self.models, "problems": []}

    def model_entries(self):
        entries = []
        for served in self.models:
            fields = {"input_modalities": ["text", "image"]} if served["name"] in self.vision_models else {}
            entries.append({"id": served["name"], **fields})
            entries += [{"id": name, "parent": served["name"], **fields} for name in served["adapters"]]
        return entries


class _Server(ThreadingHTTPServer):
    request_queue_size = socket.SOMAXCONN


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError):  # The page gives up on a server that hangs.
            super().handle()

    def do_GET(self):
        mock = self.server.mock
        mock.paths.append(self.path)
        if file := FILES_BY_PATH.get(self.path):
            self._send(200, file.read_bytes(), MEDIA_TYPES[file.suffix], HEADERS)
        elif self._is_admitted():
            self._send_state(mock)

    def do_POST(self):
        mock = self.server.mock
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if not self._is_admitted():
            return
        mock.chat_bodies.append(body)
        reply = mock.replies.pop(0)
        if not isinstance(reply, Stream):
            self._send_json(*reply)
            return
        self._send(200, b"", "text/event-stream")
        while (event := reply.events.get()) is not BREAK_OFF:
            self.wfile.write(f"data: {json.dumps(event)}\n\n".encode())

    def _is_admitted(self):
        mock = self.server.mock
        mock.answering.wait()
        if mock.proxy_status:
            self._send(mock.proxy_status, b"<html><h1>A proxy</h1></html>", "text/html")
            return False
        if mock.key and self.path != "/health" and self.headers["Authorization"] != f"Bearer {mock.key}":
            self._send_json(401, error_body("the API key is missing or wrong", "unauthorized"))
            return False
        return True

    def _send_state(self, mock):
        match self.path:
            case "/status":
                self._send_json(200, mock.status())
            case "/v1/models":
                self._send_json(200, {"data": mock.model_entries()})
            case "/metrics":
                lines = [f"tokenbus_{name} {value}\n" for name, value in mock.metrics().items()]
                self._send(200, "".join(lines).encode(), "text/plain")
            case "/health" if mock.is_draining:
                self._send_json(503, error_body("the server is shutting down", "draining"))
            case "/health":
                self._send_json(200, {"status": "ok"})
            case _:
                self._send_json(404, error_body("Not Found", "invalid_request"))

    def _send_json(self, status, body):
        self._send(status, json.dumps(body).encode(), "application/json")

    def _send(self, status, data, media_type, headers=()):
        self.send_response(status)
        for name, value in {"Content-Type": f"{media_type}; charset=utf-8", **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)
