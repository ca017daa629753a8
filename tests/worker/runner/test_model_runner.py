"""Whole steps: the bits of a row in any company, and what each sampling field does."""

import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
    WatermarkDetector,
    WatermarkingConfig,
)

from tests.models import cpu, loader_for, transformers_logits
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.steps import NewSequence, Step
from tokenbus_common.settings import ModelSettings, SharedSettings
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_worker.backends.cpu import CpuBackend, instruction_sets
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.sampling.tensors import SamplingTensors

TOKENS = torch.randint(333, (600,), generator=torch.Generator().manual_seed(0)).tolist()


def runner_for(folder, backend, graphs=()):
    family, loader = loader_for(folder, backend)
    runner = ModelRunner(loader, family.build(loader), 4, SharedSettings())
    runner.allocate(160, 4)
    runner.capture(graphs)
    return runner


def join(sequence, tokens, stop_tokens=(), prompt_length=None, **fields):
    place = {
        "num_computed_tokens": 0,
        "state_slot": sequence,
        "block_table": list(range(40 * sequence, 40 * sequence + 40)),
    }
    lengths = {"token_ids": tokens, "num_prompt_tokens": prompt_length or len(tokens)}
    return NewSequence(
        sequence_id=sequence, sampling=SamplingParams(**fields), stop_token_ids=stop_tokens, **lengths, **place
    )


def step(counts, joins=()):
    return Step(
        number=0,
        removed_ids=[],
        new_sequences=joins,
        new_block_owners=[],
        new_blocks=[],
        sequence_ids=[*counts],
        num_scheduled_tokens=[*counts.values()],
    )


def generate(runner, joining, count):
    runner.clear()
    steps = [
        step({joining.sequence_id: len(joining.token_ids)}, [joining]),
        *[step({joining.sequence_id: 1})] * (count - 1),
    ]
    return [token for each in steps for token in runner.launch(each).wait_result().token_ids]


@pytest.mark.parametrize("instruction_set", instruction_sets())
@pytest.mark.parametrize("length", [1, 17, 256, 257, 600])
def test_a_row_has_the_same_bits_however_it_is_computed(tiny_model, instruction_set, length):
    def last_logits(threads, chunks, company, graphs=()):
        runner = runner_for(tiny_model, CpuBackend(cpu(threads), instruction_set), graphs)
        joins = [*(join(other, TOKENS[other:]) for other in company), join(0, TOKENS[:length])]
        for index, count in enumerate(chunks):
            counts = {**{other: 1 if graphs else other for other in company}, 0: count}
            logits = runner.compute(step(counts, [] if index else joins))[-1]
        return logits[-1]

    whole = last_logits(1, [length], [])
    in_chunks = [len(list(run)) for _, run in itertools.groupby(range(length), lambda at: at // 37)]
    then_decoding = [length - 1, 1] if length > 1 else [1]
    assert torch.equal(whole, last_logits(3, in_chunks, [1, 2, 3]))
    assert torch.equal(whole, last_logits(2, then_decoding, [3]))
    assert torch.equal(whole, last_logits(2, in_chunks, [2], graphs=[1]))  # recorded as they come
    assert torch.equal(whole, last_logits(4, then_decoding, [], graphs=[1]))
    assert torch.equal(whole, last_logits(2, then_decoding, [], graphs=[3]))  # padded


@pytest.fixture(scope="module")
def runner(tiny_model):
    return runner_for(tiny_model, CpuBackend(cpu()), [1])


def test_a_sampled_reply_goes_on_the_same_from_any_point(runner):
    fields = {"seed": 2**40, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    whole = generate(runner, join(0, TOKENS[:9], **fields), 30)
    assert generate(runner, join(2, TOKENS[:9] + whole[:11], prompt_length=9, **fields), 19) == whole[11:]
    assert generate(runner, join(0, TOKENS[:9], **{**fields, "seed": 2**41}), 30) != whole


def test_penalties_and_bias_follow_their_definitions(tiny_model):
    runner, prompt = runner_for(tiny_model, ReferenceBackend(cpu(), torch.float32)), TOKENS[:20]
    fields = {"repetition_penalty": 1.4, "presence_penalty": -1.5, "frequency_penalty": 0.4, "logit_bias": {5: 3, 6: 3}}
    reply = generate(runner, join(0, prompt, temperature=0, **fields), 40)
    assert max(Counter(reply).values()) > 1
    for index, logits in enumerate(transformers_logits(tiny_model, prompt + reply)[19:-1]):
        logits[[5, 6]] += 3
        logits = RepetitionPenaltyLogitsProcessor(1.4)(torch.tensor([prompt + reply[:index]]), logits[None])[0]
        for token, count in Counter(reply[:index]).items():
            logits[token] -= 0.4 * count - 1.5
        assert reply[index] == logits.argmax()


def test_a_stop_token_is_held_off_for_min_tokens_and_then_ends_the_sequence(runner):
    reply = generate(runner, join(0, [1], stop_tokens=[7], logit_bias={7: 100}, min_tokens=3), 6)
    assert (len(reply), reply.index(7)) == (4, 3)


def test_draws_follow_the_distribution_that_transformers_defines():
    logits, count = torch.randn(1, 200, generator=torch.Generator().manual_seed(1)) * 2, 20000
    warped = logits / 1.3
    for warper in (TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.1)):
        warped = warper(None, warped)
    expected, draws = warped.softmax(1)[0] * count, SamplingTensors(1, 200)
    draws.add_sequence(0, SamplingParams(temperature=1.3, top_k=30, top_p=0.9, min_p=0.1, seed=0))
    rows = torch.from_numpy(draws.at(np.zeros(count, int), np.arange(count)))
    seen = CpuBackend(cpu()).sample(logits.expand(count, -1), rows).bincount(minlength=200)
    kept = expected > 0
    assert torch.equal(seen > 0, kept)
    assert ((seen - expected)[kept] ** 2 / expected[kept]).sum() < 3 * kept.sum()


def test_a_grammar_that_breaks_under_way_ends_its_sequence_alone(tiny_model):
    files, runner = ModelFiles(str(tiny_model), None), runner_for(tiny_model, CpuBackend(cpu()))
    runner.matchers = GrammarCompiler(files, files.model_info("", ModelSettings()))
    strayed = join(0, [1, 2], prompt_length=1).model_copy(update={"grammar": 'start: "abc"'})
    result = runner.launch(step({0: 2, 1: 1}, [strayed, join(1, [1])])).wait_result()
    assert (result.sequence_ids, list(result.failures)) == ([1], [0])


def test_transformers_finds_the_watermark(tiny_model, runner):
    config = AutoConfig.from_pretrained(tiny_model)
    detector = WatermarkDetector(config, "cpu", WatermarkingConfig(greenlist_ratio=0.5), ignore_repeated_ngrams=True)
    marked, plain = (
        detector(torch.tensor([generate(runner, join(0, [1], seed=1, watermark=each), 120)]), return_dict=True).z_score
        for each in (True, False)
    )
    assert marked > 4 > plain
