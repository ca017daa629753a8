"""What `make gpu-check` asks of a running server. The functions serve for any backend."""

import os
import random
import signal
from typing import NamedTuple

import torch

from tests.models import cpu, our_logits
from tests.servers import at_once
from tests.system.streams import texts
from tokenbus_worker.backends.reference import ReferenceBackend

NUM_PROMPT_TOKEN_IDS = 300
# A random router sends a few tokens to another expert at the least rounding, so the largest error says nothing.
ERROR_QUANTILES = torch.tensor([0.5, 0.85])
MAX_ERROR_RATIO = 4
MIN_TOLERANCE = 1e-3


class Reply(NamedTuple):
    token_ids: list[int]
    logprobs: list[float]


def random_prompts(lengths):
    rng = random.Random(0)
    return [rng.choices(range(NUM_PROMPT_TOKEN_IDS), k=length) for length in lengths]


def generate(server, prompt, num_tokens, **fields):
    fields |= {"max_tokens": num_tokens, "seed": 0, "logprobs": 0, "ignore_eos": True, "return_token_ids": True}
    choice = server.choice(prompt, **fields)
    assert len(choice["token_ids"]) == num_tokens
    return Reply(choice["token_ids"], choice["logprobs"]["token_logprobs"])


def reference_logprobs(folder, dtype, prompts, replies):
    """The log-probabilities of all replies' tokens under `reference`, as one tensor."""
    backend = ReferenceBackend(cpu(threads=1), dtype)
    backend.dtype = dtype  # On a CPU it would compute in float32.
    logprobs = []
    for prompt, reply in zip(prompts, replies, strict=True):
        logits = our_logits(folder, backend, prompt + reply.token_ids)
        rows = logits[len(prompt) - 1 : -1].float().log_softmax(dim=1)
        logprobs.append(rows[range(len(rows)), reply.token_ids])
    return torch.cat(logprobs)


def assert_logprobs_match_reference(server, folder, dtype, prompt_lens, num_tokens):
    """Tiny random models amplify rounding, each by its own factor. So the tolerance is a multiple of the error that
    `reference` itself has in the served type."""
    prompts = random_prompts(prompt_lens)
    replies = at_once(lambda prompt: generate(server, prompt, num_tokens), prompts)
    served = torch.tensor([logprob for reply in replies for logprob in reply.logprobs])
    exact = reference_logprobs(folder, torch.float32, prompts, replies)
    rounded = reference_logprobs(folder, dtype, prompts, replies)
    errors = (served - exact).abs().quantile(ERROR_QUANTILES)
    tolerances = MAX_ERROR_RATIO * (rounded - exact).abs().quantile(ERROR_QUANTILES) + MIN_TOLERANCE
    print(f"errors {errors.tolist()}, tolerances {tolerances.tolist()}")
    assert (errors < tolerances).all()


def assert_same_bits_alone_batched_cached_and_scored(server, prompt_lens, num_tokens):
    """A salt of its own keeps each round out of the others' prefix cache."""
    prompts = random_prompts(prompt_lens)
    alone = [generate(server, prompt, num_tokens, cache_salt="alone") for prompt in prompts]
    assert at_once(lambda prompt: generate(server, prompt, num_tokens, cache_salt="batched"), prompts) == alone

    assert server.metric("tokenbus_cached_prompt_tokens_total") == 0
    assert at_once(lambda prompt: generate(server, prompt, num_tokens, cache_salt="alone"), prompts) == alone
    assert server.metric("tokenbus_cached_prompt_tokens_total") > 0

    for prompt, reply in zip(prompts, alone, strict=True):
        scored = server.choice(prompt + reply.token_ids, max_tokens=0, echo=True, logprobs=0, cache_salt="scored")
        assert scored["logprobs"]["token_logprobs"][-num_tokens:] == reply.logprobs


def assert_same_text_after_a_kill(server, num_tokens):
    """`num_tokens` must be so many that the streams are still open when the worker is killed."""
    fields = {"max_tokens": num_tokens, "stop": []}
    expected = texts(server, **fields)
    (victim,) = server.pids("worker")
    assert server.metric("tokenbus_recoveries_total") == 0
    assert texts(server, lambda: os.kill(victim, signal.SIGKILL), **fields) == expected
    assert server.metric("tokenbus_recoveries_total") > 0
    assert victim not in server.pids("worker")
