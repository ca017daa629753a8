"""Rows of the batch format, and a server whose answers a test scripts."""

import asyncio
import json
from collections import Counter
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.test_utils import TestServer

ROUTE = "/v1/completions"


def line_for(custom_id, **changes):
    row = {"custom_id": custom_id, "method": "POST", "url": ROUTE, "body": {"prompt": f"text {custom_id}"}}
    return json.dumps({**row, **changes}, ensure_ascii=False)


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
    return path


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


class EchoServer:
    """Answers with the request's body. A prompt's entry in `faults` lists the statuses that it gets first."""

    def __init__(self, capacity=1000, faults=()):
        self.capacity = capacity
        self.faults = {prompt: list(statuses) for prompt, statuses in dict(faults).items()}
        self.answered = Counter()
        self.num_open = 0
        self.max_num_open = 0
        self.authorization = None

    @asynccontextmanager
    async def running(self):
        app = web.Application()
        app.router.add_post(ROUTE, self._answer)
        async with TestServer(app) as server:
            yield f"http://127.0.0.1:{server.port}"

    async def _answer(self, request):
        body = await request.json()
        self.authorization = request.headers.get("Authorization")
        if statuses := self.faults.get(body["prompt"]):
            status = statuses.pop(0)
            if status == "disconnect":
                request.transport.abort()
                return web.Response()
            if status == "hang":
                await asyncio.Event().wait()
            return web.json_response({"error": {"message": "a scripted fault"}}, status=status)
        if self.num_open >= self.capacity:
            return web.Response(status=429)
        self.num_open += 1
        self.max_num_open = max(self.max_num_open, self.num_open)
        await asyncio.sleep(0.005)
        self.num_open -= 1
        self.answered[body["prompt"]] += 1
        return web.json_response(body)
