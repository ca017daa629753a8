"""Every family's blocks go from worker to worker, through a scheduler's restart and to disk, and no bit changes.

The scheduler and the workers are real, and share this process. Blocks travel on real sockets.
"""

import itertools
import random
import time
from collections import Counter, deque

import pytest

from tests.models import FAMILY_SETTINGS, save_adapter, save_tiny_model
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.control import HUB, PROTOCOL, Heartbeat, Hello, MemberInfo, Ready, Welcome
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Failed, MetricEvent, Submit
from tokenbus_common.settings import (
    BusSettings,
    ModelSettings,
    ModelSource,
    RankSettings,
    SharedSettings,
    WorkerSettings,
)
from tokenbus_scheduler.core import Scheduler
from tokenbus_scheduler.transfer import lenders
from tokenbus_worker.core import Worker

RECURRENT_FAMILIES = ["granitemoehybrid", "lfm2", "qwen3_5_moe_text", "qwen3_5_text"]
NUM_PROMPT_TOKENS = 100
NUM_REPLY_TOKENS = 40


class Cluster:
    """The clock stands still while a fetch is awaited, so a busy machine makes no fetch late."""

    def __init__(self, model_info, bus_folder, **worker_settings):
        self.welcome = Welcome(model=model_info, settings=SharedSettings(max_batch_size=4, max_batch_tokens=48))
        bus = BusAddress.parse(BusSettings(bus=f"ipc://{bus_folder}"))
        self.workers = {
            name: Worker(ModelSource(), WorkerSettings(device="cpu", threads=1, **settings), RankSettings(), bus=bus)
            for name, settings in worker_settings.items()
        }
        self.attempts = itertools.count()
        self.now = 0.0
        self.restart_scheduler()

    def restart_scheduler(self):
        self.scheduler = Scheduler(self.welcome, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self.inboxes = {name: deque() for name in self.workers}
        for role in ("gateway", "detokenizer"):
            self.tell_scheduler(role, Hello(protocol=PROTOCOL, role=role, host="", pid=0))
            self.tell_scheduler(role, Ready())
        for name, worker in self.workers.items():
            worker.reset(self.now)
            self.tell_scheduler(name, Hello(protocol=PROTOCOL, role="worker", host="", pid=0))
        self.run_while(lambda: any(self.inboxes.values()))

    def tell_scheduler(self, sender, message):
        for receiver, sent in self.scheduler.receive(sender, message, self.now) + self.scheduler.tick(self.now):
            assert not isinstance(sent, Failed), sent
            if receiver in self.workers:
                self.inboxes[receiver].append(decode(encode(sent)))
            elif isinstance(sent, Tokens):
                self.reply += [(token_id, sent.logprobs[row].logprob) for row, token_id in enumerate(sent.token_ids)]
            elif isinstance(sent, MetricEvent):
                self.counts.update(peer=sent.num_peer_blocks, disk=sent.num_disk_blocks, missed=sent.num_missed_blocks)
                self.counts.update(recomputed=sent.num_tokens)

    def run_while(self, condition):
        deadline = time.monotonic() + 60
        while condition():
            assert time.monotonic() < deadline, "it hangs"
            if not any(self.inboxes.values()):
                time.sleep(0.0005)  # for the threads that copy
                self.now += 0 if self.scheduler.fetcher.copies else 0.001
                self.tell_scheduler("gateway", Heartbeat())
            for name, worker in self.workers.items():
                outbox = []
                if self.inboxes[name]:
                    self.now += 0.001
                    outbox = worker.receive(HUB, self.inboxes[name].popleft(), self.now)
                for _, sent in outbox + worker.tick(self.now):
                    self.tell_scheduler(name, sent)

    def submit(self, request, delivered=()):
        self.reply = list(delivered)  # (token id, logprob) for each token
        self.counts = Counter()
        route = Route(request_id="", attempt=next(self.attempts), gateway="gateway", detokenizer="detokenizer")
        output = [token_id for token_id, _ in delivered]
        submit = Submit(route=route, output_token_ids=output, stop_token_ids=[], recovery_timeout=9, **request)
        self.tell_scheduler("gateway", submit)

    def serve(self, request, delivered=()):
        self.submit(request, delivered)
        self.run_while(lambda: self.scheduler.sequences or any(self.inboxes.values()))
        return self.reply

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for worker in self.workers.values():
            worker.shut_down(deadline=time.monotonic() + 60)


@pytest.mark.parametrize("family", sorted(FAMILY_SETTINGS))
def test_a_reply_has_the_same_bits_wherever_its_blocks_have_been(tmp_path_factory, monkeypatch, family):
    monkeypatch.setattr(lenders, "FETCH_LATENCY_SECONDS", -1)  # A tiny model would always compute.
    rng = random.Random(family)
    folder = tmp_path_factory.mktemp("kv")
    model = save_tiny_model(folder / "model", family, **FAMILY_SETTINGS[family])
    adapters = None
    if rng.random() < 0.4:
        targets = r".*\.(c_attn|qkv_proj|v_proj|o_proj|out_proj)"
        save_adapter(folder / "adapter", model, r=2, target_modules=targets, fan_in_fan_out=family == "gpt2")
        adapters = f"a={folder / 'adapter'}"
    info = read_model_info(
        ModelFiles(str(model), None), "model", ModelSettings(max_total_tokens=160, lora_adapters=adapters)
    )
    settings = {"kv_cache_tokens": 400, "kv_cache_dtype": rng.choice(["auto", "int8", "fp8"])}
    if family not in RECURRENT_FAMILIES and rng.random() < 0.4:
        settings |= {"speculate": 3, "draft_model": str(model), "multi_step_time": 0}
    with_disk = settings | {"disk_cache": folder / "disk", "disk_cache_size": 0.01}
    request = {
        "prompt_token_ids": rng.choices(range(300), k=NUM_PROMPT_TOKENS),
        "sampling": SamplingParams(max_tokens=NUM_REPLY_TOKENS, seed=1, logprobs=0),
        "adapter": info.adapters[0] if adapters else None,
    }

    with Cluster(info, folder, only=with_disk) as cluster:
        expected = cluster.serve(request)
    assert len(expected) == NUM_REPLY_TOKENS

    with Cluster(info, folder, only=with_disk) as cluster:
        assert cluster.serve(request) == expected
        assert cluster.counts["disk"] > 0
        assert cluster.counts["missed"] == 0

    with Cluster(
        info, folder, prefill=settings | {"phase": "prefill"}, decode=settings | {"phase": "decode"}
    ) as cluster:
        cluster.submit(request)
        cluster.run_while(lambda: len(cluster.reply) < 30)
        assert cluster.counts["peer"] >= NUM_PROMPT_TOKENS // 16
        assert cluster.counts["recomputed"] < 16
        cluster.restart_scheduler()
        assert cluster.serve(request, delivered=cluster.reply[: NUM_REPLY_TOKENS - 1]) == expected
        assert cluster.counts["recomputed"] < 32
