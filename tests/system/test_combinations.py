"""Features drawn at random, on the real scheduler and worker, against each request served by itself with none.

python -m pytest tests/system/test_combinations.py, with COMBINATIONS=500 for more seeds
"""

import functools
import itertools
import os
import random
from collections import Counter, deque

import pytest
import torch

from tests.models import FAMILY_SETTINGS, save_adapter, save_tiny_model
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import HUB, PROTOCOL, Hello, MemberInfo, MemberLeft, Ready, Welcome
from tokenbus_common.protocol.operator import ResetCache
from tokenbus_common.protocol.output import Tokens
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Submit
from tokenbus_common.settings import ModelSettings, ModelSource, RankSettings, SharedSettings, WorkerSettings
from tokenbus_scheduler.core import Scheduler
from tokenbus_worker.core import Worker

SEEDS = int(os.environ.get("COMBINATIONS", 14))
RECURRENT = ["lfm2", "qwen3_5_text"]
seen = Counter()


class Bus:
    """One scheduler and one worker. It stands in for the gateway and the detokenizer."""

    def __init__(self, card, shared, **settings):
        self.settings = WorkerSettings(device="cpu", threads=1, **settings)
        own = MemberInfo(role="scheduler", id=HUB, host="", pid=0)
        self.scheduler, self.ids = Scheduler(Welcome(model=card, settings=shared), own), itertools.count()
        self.replies, self.inbox = {}, deque()
        for role in ("gateway", "detokenizer"):
            self.tell(role, Hello(protocol=PROTOCOL, role=role, host="", pid=0))
            self.tell(role, Ready())
        self.start_worker()

    def start_worker(self):
        self.worker, self.worker_id = Worker(ModelSource(), self.settings, RankSettings()), f"worker{next(self.ids)}"
        self.tell(self.worker_id, Hello(protocol=PROTOCOL, role="worker", host="", pid=0))

    def kill_worker(self):
        self.inbox.clear()
        self.tell(self.worker_id, MemberLeft(reason="killed"))
        self.start_worker()

    def tell(self, sender, message):
        for receiver, letter in [*self.scheduler.receive(sender, message, 0), *self.scheduler.tick(0)]:
            assert letter.type != "failed", letter
            if receiver.startswith("worker"):
                self.inbox.append(letter.model_copy(deep=True))
            elif isinstance(letter, Tokens):
                for row, (attempt, token) in enumerate(zip(letter.attempts, letter.token_ids, strict=True)):
                    self.replies[attempt].append((token, letter.logprobs[row].logprob))
            elif letter.type == "metric_event":
                seen.update({letter.event: 1, "accepted": letter.num_accepted_tokens})

    def serve(self, requests, kill_at=None):
        attempts = [next(self.ids) for _ in requests]
        for attempt, request in zip(attempts, requests, strict=True):
            self.replies[attempt] = []
            route = Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="detokenizer")
            self.tell("gateway", Submit(route=route, output_token_ids=[], recovery_timeout=9, **request))
        turns = itertools.count()
        while self.scheduler.sequences or self.inbox or self.worker.poll_timeout() == 0:
            if next(turns) == kill_at:
                self.kill_worker()
            if self.inbox:
                letter = self.inbox.popleft()
                seen.update(name for name in ("swaps_in", "state_copies") if getattr(letter, name, None))
                mail = self.worker.receive(HUB, letter, 0)
            else:
                mail = self.worker.tick(0)
                assert mail, "requests are left, and nothing is under way"
            for _, letter in mail:
                self.tell(self.worker_id, letter)
        return [self.replies[attempt] for attempt in attempts]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def save(family):
        folder = tmp_path_factory.mktemp(family)
        model = save_tiny_model(folder / "model", family, **FAMILY_SETTINGS[family])
        for rank in (2, 5):
            targets = r".*\.(c_attn|qkv_proj|v_proj|o_proj|out_proj)"
            save_adapter(folder / str(rank), model, r=rank, target_modules=targets, fan_in_fan_out=family == "gpt2")
        return model

    return save


def draw_request(rng, prefix, adapters):
    fields = rng.choice([{"temperature": 0}, {"temperature": 0.2, "top_k": 3}, {"top_p": 0.8, "presence_penalty": -2}])
    sampling = SamplingParams(max_tokens=rng.randint(1, 50), seed=rng.randrange(2), logprobs=0, **fields)
    return {
        "prompt_token_ids": prefix[: rng.choice([1, 33, 60])] + rng.choices(range(3), k=rng.randint(1, 20)),
        "sampling": sampling.model_copy(update={"watermark": rng.random() < 0.3}),
        "stop_token_ids": rng.sample(range(333), 3),
        "adapter_index": rng.choice([None, 0, 1]) if adapters else None,
    }


@pytest.mark.parametrize("seed", range(SEEDS))
def test_no_combination_changes_a_token_or_a_score(model_of, seed):
    rng, family = random.Random(seed), sorted(FAMILY_SETTINGS)[seed % len(FAMILY_SETTINGS)]
    model = model_of(family)
    adapters = rng.choice([None, f"a={model.parent / '2'},b={model.parent / '5'}"])
    card = ModelFiles(str(model), None).model_info("model", ModelSettings(max_total_tokens=160, lora_adapters=adapters))
    numbers = {"quantize": rng.choice([None, "int8", "int4"]), "kv_cache_dtype": rng.choice(["auto", "int8", "fp8"])}
    features = {"kv_cache_tokens": rng.choice([160, 240, 2000]), "swap_space": rng.choice([0, 1e-4, 1e-2])}
    if family not in RECURRENT and rng.random() < 0.8:
        features |= {"speculate": rng.choice([1, 4, 9]), "draft_model": rng.choice([None, str(model)])}
    limits = SharedSettings(max_batch_size=rng.choice([2, 8]), max_batch_tokens=rng.choice([7, 48, 256]))
    prefix = rng.choices(range(333), k=10) * 6
    requests = [draw_request(rng, prefix, adapters) for _ in range(8)]

    got = Bus(card, limits, **numbers, **features).serve(requests * 2, rng.choice([None, rng.randint(5, 80)]))
    plain = Bus(card, SharedSettings(), **numbers, kv_cache_tokens=2000)
    oracle = Bus(card, SharedSettings(), **numbers, kv_cache_tokens=2000, backend="reference")
    errors = []
    for index, request in enumerate(requests):
        plain.tell("gateway", ResetCache())
        (alone,) = plain.serve([request])
        assert got[index] == got[index + len(requests)] == alone
        first = {**request, "sampling": request["sampling"].model_copy(update={"max_tokens": 1})}
        (((token, logprob),),) = oracle.serve([first])
        errors.append(abs(logprob - alone[0][1]) + (token != alone[0][0]))
    assert torch.tensor(errors).median() < (0.15 if numbers["kv_cache_dtype"] == "fp8" else 0.03)


def test_the_seeds_above_have_reached_every_feature():
    assert all(seen[each] for each in ("accepted", "swaps_in", "state_copies", "preempted", "recovered")), seen
