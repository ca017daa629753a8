"""Real tokenbus processes on real sockets."""

import itertools
import json
import os
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import psutil
from prometheus_client.parser import text_string_to_metric_families

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMAND = [sys.executable, "-m", "tokenbus_cli"]


# A port is free only until its server starts, so each of pytest's workers has a range of its own. All of them lie below
# the ports that the system hands out.
_worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_range_start = 12000 + _worker_index % 8 * 2500 + _worker_index // 8 % 2 * 1250
_ports = itertools.count(_range_start + os.getpid() % 50 * 20)


def free_ports(count):
    """Ports with neighbouring numbers, as a bus needs."""
    while True:
        ports = list(itertools.islice(_ports, count))
        with suppress(OSError), ExitStack() as stack:
            for port in ports:
                stack.enter_context(socket.create_server(("127.0.0.1", port)))
            return ports


def until(condition, seconds=45):
    """The first true result of `condition()`. The time limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.03)
    return result


def at_once(function, items):
    """The function's result for each item, with a thread for each."""
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


def is_alive(process):
    """A zombie has ended, though nobody has waited for it yet."""
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Process(psutil.Popen):
    log = None

    def output(self):
        return self.log.read_text()


class Gateway:
    """The HTTP and SDK ports of a `serve` or `gateway` process."""

    def __init__(self, process, port, zmq_port, host="127.0.0.1"):
        self.process = process
        self.url = f"http://{host}:{port}"
        self.sdk = f"tcp://{host}:{zmq_port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def healthy(self):
        with suppress(httpx.TransportError):
            return self.http.get("/health").is_success
        return False

    def ready(self):
        until(lambda: self.healthy() or self.process.poll() is not None, 240)
        assert self.healthy(), self.process.output()
        return self

    def status(self):
        return self.http.get("/status").json()

    def metric(self, name):
        """The sum of a metric's series."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = itertools.chain.from_iterable(family.samples for family in families)
        return sum(sample.value for sample in samples if sample.name == name)

    def pids(self, role):
        return [member["pid"] for member in self.status()["members"] if member["role"] == role]

    def post(self, prompt, **fields):
        return self.http.post("/v1/completions", json={"prompt": prompt, **fields})

    def choice(self, prompt, **fields):
        return self.post(prompt, **fields).raise_for_status().json()["choices"][0]

    def events(self, prompt, **fields):
        with self.http.stream("POST", "/v1/completions", json={"prompt": prompt, "stream": True, **fields}) as response:
            for line in response.raise_for_status().iter_lines():
                if line.startswith("data: {"):
                    yield json.loads(line.removeprefix("data: "))


class Processes:
    """Starts tokenbus commands, and ends whatever is left of them."""

    def __init__(self, folder):
        self._folder = folder
        self._started = []

    def start(self, *arguments, env=(), prefix=()):
        log = self._folder / f"{len(self._started)}-{arguments[0]}.log"
        with log.open("w") as file:
            command = [*prefix, *COMMAND, *map(str, arguments)]
            options = {"stdin": subprocess.DEVNULL, "stdout": file, "stderr": file}
            process = Process(command, env={**os.environ, **dict(env)}, **options)
        process.log = log
        self._started.append(process)
        return process

    def gateway(self, *arguments, **options):
        """`serve` or `gateway`, on free ports."""
        port, zmq_port = free_ports(2)
        return Gateway(self.start(*arguments, "--port", port, "--zmq-port", zmq_port, **options), port, zmq_port)

    def failure(self, *arguments, **options):
        """The last line of a command that must fail with a message."""
        process = self.start(*arguments, **options)
        assert process.wait(120) != 0
        assert "Traceback" not in process.output()
        return process.output().splitlines()[-1]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        running = [process for process in self._started if process.poll() is None]
        family = list(running)
        for process in running:
            family += process.children(recursive=True)
            process.terminate()
        _, survivors = psutil.wait_procs(family, timeout=5)
        for process in survivors:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for process in self._started:
            print(process.output()[-6000:])  # shown when a test fails
