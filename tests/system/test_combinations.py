"""Features drawn at random, on the real scheduler and worker, against each request served by itself with none.

python -m pytest tests/system/test_combinations.py, with COMBINATIONS=500 for more seeds
"""

import functools
import itertools
import os
import random
from collections import Counter

import pytest
import torch

from tests.models import FAMILY_SETTINGS, save_adapter, save_tiny_model
from tests.system.in_process import SECONDS_PER_TURN, InProcessBus
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.operator import ResetCache
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Failed, MetricEvent, Submit
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_common.settings import ModelSettings, SharedSettings

NUM_SEEDS = int(os.environ.get("COMBINATIONS", len(FAMILY_SETTINGS)))
RECURRENT_FAMILIES = ["granitemoehybrid", "lfm2", "qwen3_5_moe_text", "qwen3_5_text"]
VOCAB_SIZE = 333
EOS_TOKEN_ID = 332
GRAMMARS = [
    "start: /(?s:.*)/",
    'start: (/[a-c]+/ ", " | "(" /[0-9]/ ")")+',
    'start: %json {"type": "array", "items": {"enum": ["red", "green", 12]}, "minItems": 4}',
]
BAD_WORDS = [[token_id] * (1 + token_id % 3) for token_id in range(VOCAB_SIZE)]
features_seen = Counter()


class Bus(InProcessBus):
    """Counts the features that come into play in `features_seen`."""

    def __init__(self, model_info, shared, **worker_settings):
        self.attempts_with_grammar = set()
        super().__init__(model_info, shared, **worker_settings)

    def observe(self, message):
        assert not isinstance(message, Failed), message
        if isinstance(message, MetricEvent):
            features_seen.update({message.event: 1, "accepted": message.num_accepted_tokens})
            if message.attempt in self.attempts_with_grammar:
                features_seen.update(
                    accepted_under_grammar=message.num_accepted_tokens,
                    rejected_under_grammar=message.num_draft_tokens - message.num_accepted_tokens,
                )

    def run_worker_once(self):
        self.now += SECONDS_PER_TURN
        if self.worker_inbox:
            message = self.worker_inbox.popleft()
            if isinstance(message, Step):
                features_seen.update(swaps_in=len(message.swaps_in), state_copies=len(message.state_copies))
                features_seen.update(window_swaps_in=len(message.window_swaps_in))
            outbox = self.worker.receive(HUB, message, self.now)
        else:
            assert self.worker.poll_timeout() == 0, "requests are left, and nothing is under way"
            outbox = self.worker.tick(self.now)
        for _, sent in outbox:
            if isinstance(sent, StepResult) and sent.num_steps > 1:
                features_seen.update(multi_steps=1, multi_steps_with_drafts=bool(sent.num_draft_tokens))
            self.tell_scheduler(self.worker_id, sent)

    def serve(self, requests, kill_at_turn=None):
        routes = [self.new_route() for _ in requests]
        for route, request in zip(routes, requests, strict=True):
            if request["grammar"]:
                self.attempts_with_grammar.add(route.attempt)
            self.tell_scheduler("gateway", Submit(route=route, output_token_ids=[], recovery_timeout=9, **request))
        turns = itertools.count()
        while self.scheduler.sequences or self.worker_inbox or self.worker.poll_timeout() == 0:
            if next(turns) == kill_at_turn:
                self.kill_worker()
            self.run_worker_once()
        return [self.replies[route.attempt] for route in routes]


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
    grammar = rng.choice(GRAMMARS) if rng.random() < 0.4 else None
    return {
        "grammar": grammar,
        "bad_word_token_ids": rng.choice([[], BAD_WORDS]),
        "prompt_token_ids": prefix[: rng.choice([1, 33, 60])] + rng.choices(range(3), k=rng.randint(1, 20)),
        "sampling": sampling.model_copy(update={"watermark": rng.random() < 0.3}),
        "stop_token_ids": [EOS_TOKEN_ID, *rng.sample(range(VOCAB_SIZE), 3)],
        "adapter": rng.choice([None, *adapters]) if adapters else None,
    }


@pytest.mark.parametrize("seed", range(NUM_SEEDS))
def test_no_combination_changes_a_token_or_a_logprob(model_of, seed):
    rng = random.Random(seed)
    family = sorted(FAMILY_SETTINGS)[seed % len(FAMILY_SETTINGS)]
    model = model_of(family)
    adapters = rng.choice([None, f"a={model.parent / '2'},b={model.parent / '5'}"])
    info = read_model_info(
        ModelFiles(str(model), None), "model", ModelSettings(max_total_tokens=160, lora_adapters=adapters)
    )
    numerics = {"quantize": rng.choice([None, "int8", "int4"]), "kv_cache_dtype": rng.choice(["auto", "int8", "fp8"])}
    features = {"kv_cache_tokens": rng.choice([160, 240, 2000]), "swap_space": rng.choice([0, 1e-4, 1e-2])}
    if family not in RECURRENT_FAMILIES and rng.random() < 0.8:
        features |= {"speculate": rng.choice([1, 4, 9]), "draft_model": rng.choice([None, str(model)])}
    limits = SharedSettings(max_batch_size=rng.choice([2, 8]), max_batch_tokens=rng.choice([7, 48, 256]))
    prefix = rng.choices(range(VOCAB_SIZE), k=10) * 6
    requests = [draw_request(rng, prefix, info.adapters) for _ in range(8)]
    kill_at_turn = rng.choice([None, rng.randint(5, 80)])

    combined = Bus(info, limits, **numerics, **features).serve(requests * 2, kill_at_turn)
    plain = Bus(info, SharedSettings(), **numerics, kv_cache_tokens=2000, speculate=0, multi_step_time=0)
    reference = Bus(info, SharedSettings(), **numerics, kv_cache_tokens=2000, backend="reference")
    errors = []
    for index, request in enumerate(requests):
        plain.tell_scheduler("gateway", ResetCache())
        (alone,) = plain.serve([request])
        assert combined[index] == alone
        assert combined[index + len(requests)] == alone
        errors.append(first_token_error(reference, plain, request))
    tolerance = 0.15 if numerics["kv_cache_dtype"] == "fp8" else 0.03
    assert torch.tensor(errors).median() < tolerance


@pytest.mark.parametrize("seed", range(0, NUM_SEEDS, 2))
def test_sampling_inside_a_graph_changes_no_token(model_of, seed):
    """A sequence that asks for logprobs is sampled outside the graph."""
    rng = random.Random(seed)
    family = sorted(FAMILY_SETTINGS)[seed % len(FAMILY_SETTINGS)]
    model = model_of(family)
    adapters = rng.choice([None, f"a={model.parent / '2'},b={model.parent / '5'}"])
    info = read_model_info(
        ModelFiles(str(model), None), "model", ModelSettings(max_total_tokens=160, lora_adapters=adapters)
    )
    bus = Bus(info, SharedSettings(max_batch_size=3), kv_cache_tokens=240)
    requests = [draw_request(rng, [5, 6, 7] * 20, info.adapters) for _ in range(6)]

    def token_ids(**fields):
        fields |= {"watermark": False, "presence_penalty": 0}
        unprocessed = {"grammar": None, "bad_word_token_ids": []}
        changed = [{**each, **unprocessed, "sampling": each["sampling"].model_copy(update=fields)} for each in requests]
        return [[token_id for token_id, _ in reply] for reply in bus.serve(changed)]

    assert token_ids(logprobs=None) == token_ids(logprobs=0)


def first_token_error(reference, tested, request):
    """How far the first greedy logprob is from the `reference` backend's. Another token counts as a further 1."""
    one_token = {**request, "sampling": request["sampling"].model_copy(update={"max_tokens": 1, "temperature": 0})}
    [[(expected_token_id, expected_logprob)]] = reference.serve([one_token])
    [[(token_id, logprob)]] = tested.serve([one_token])
    error = abs(logprob - expected_logprob)
    return error if token_id == expected_token_id else error + 1


def test_the_seeds_above_have_reached_every_feature():
    drafts = ("accepted", "accepted_under_grammar", "rejected_under_grammar")
    multi_steps = ("multi_steps", "multi_steps_with_drafts")
    for feature in (*drafts, *multi_steps, "swaps_in", "window_swaps_in", "state_copies", "preempted", "recovered"):
        assert features_seen[feature], feature
