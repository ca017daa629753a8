"""What the sampling parameters do, against their definitions and against transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    AutoConfig,
    MinPLogitsWarper,
    NoBadWordsLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TopKLogitsWarper,
    TopPLogitsWarper,
    WatermarkDetector,
    WatermarkingConfig,
)

from tests.models import cpu, transformers_logits
from tests.worker.steps import TOKEN_IDS, generate, new_sequence, runner_for
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_worker.backends.cpu import CpuBackend
from tokenbus_worker.backends.reference import ReferenceBackend
from tokenbus_worker.sampling.tensors import SamplingTensors


@pytest.fixture(scope="module")
def runner(tiny_model):
    return runner_for(tiny_model, CpuBackend(cpu()), graph_sizes=[1])


def test_a_seeded_output_continues_the_same_from_any_point(runner):
    prompt = TOKEN_IDS[:9]
    sampling = {"top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
    output = generate(runner, new_sequence(0, prompt, seed=2**40, **sampling), num_steps=30)
    resumed = new_sequence(2, prompt + output[:11], num_prompt_tokens=len(prompt), seed=2**40, **sampling)
    assert generate(runner, resumed, num_steps=19) == output[11:]
    assert generate(runner, new_sequence(0, prompt, seed=2**41, **sampling), num_steps=30) != output


def test_penalties_and_logit_bias_follow_their_definitions(tiny_model):
    runner = runner_for(tiny_model, ReferenceBackend(cpu(), torch.float32))
    prompt = TOKEN_IDS[:20]
    penalties = {"repetition_penalty": 1.4, "presence_penalty": -1.5, "frequency_penalty": 0.4}
    sequence = new_sequence(0, prompt, temperature=0, logit_bias={5: 3, 6: 3}, **penalties)
    output = generate(runner, sequence, num_steps=40)
    assert max(Counter(output).values()) > 1

    output_logits = transformers_logits(tiny_model, prompt + output)[len(prompt) - 1 : -1]
    for index, logits in enumerate(output_logits):
        logits[[5, 6]] += 3
        logits = RepetitionPenaltyLogitsProcessor(1.4)(torch.tensor([prompt + output[:index]]), logits[None])[0]
        for token_id, count in Counter(output[:index]).items():
            logits[token_id] -= 0.4 * count - 1.5
        assert output[index] == logits.argmax()


@pytest.mark.parametrize("words", [[[5]], [[5], [6, 6], [7, 7], [6, 7, 6], [7, 6, 7], [8, 8, 8, 8]]])
def test_bad_words_are_banned_as_in_transformers_but_only_within_the_output(tiny_model, words):
    runner = runner_for(tiny_model, ReferenceBackend(cpu(), torch.float32))
    prompt = [*TOKEN_IDS[:9], 6]
    biases = {5: 90, 6: 70, 7: 50, 8: 30}
    sequence = new_sequence(0, prompt, temperature=0, logit_bias=biases)
    output = generate(runner, sequence.model_copy(update={"bad_word_token_ids": words}), num_steps=20)
    assert output[0] == 6

    output_logits = transformers_logits(tiny_model, prompt + output)[len(prompt) - 1 : -1]
    for index, logits in enumerate(output_logits):
        logits[list(biases)] += torch.tensor(list(biases.values()))
        logits = NoBadWordsLogitsProcessor(words)(torch.tensor([[0] * 4 + output[:index]]), logits[None])[0]
        assert output[index] == logits.argmax()


def test_a_stop_token_is_banned_for_min_tokens_and_then_ends_the_sequence(runner):
    sequence = new_sequence(0, [1], stop_token_ids=[7], logit_bias={7: 100}, min_tokens=3)
    output = generate(runner, sequence, num_steps=6)
    assert len(output) == 4
    assert output.index(7) == 3


def test_samples_follow_the_distribution_that_transformers_defines():
    vocab_size = 200
    num_samples = 20000
    logits = torch.randn(1, vocab_size, generator=torch.Generator().manual_seed(1)) * 2
    warped = logits / 1.3
    for warper in (TopKLogitsWarper(30), TopPLogitsWarper(0.9), MinPLogitsWarper(0.1)):
        warped = warper(None, warped)
    expected_counts = warped.softmax(1)[0] * num_samples

    sampling_tensors = SamplingTensors(num_slots=1, vocab_size=vocab_size)
    sampling_tensors.add_sequence(0, SamplingParams(temperature=1.3, top_k=30, top_p=0.9, min_p=0.1, seed=0))
    params = sampling_tensors.gather(slots=np.zeros(num_samples, int), positions=np.arange(num_samples))
    token_ids = CpuBackend(cpu()).sample(logits.expand(num_samples, -1), torch.from_numpy(params))
    counts = token_ids.bincount(minlength=vocab_size)

    is_kept = expected_counts > 0
    assert torch.equal(counts > 0, is_kept)
    chi_squared = ((counts - expected_counts)[is_kept] ** 2 / expected_counts[is_kept]).sum()
    assert chi_squared < 3 * is_kept.sum()


def test_transformers_detects_the_watermark(tiny_model, runner):
    config = AutoConfig.from_pretrained(tiny_model)
    detector = WatermarkDetector(config, "cpu", WatermarkingConfig(greenlist_ratio=0.5), ignore_repeated_ngrams=True)

    def z_score(watermark):
        output = generate(runner, new_sequence(0, [1], seed=1, watermark=watermark), num_steps=120)
        return detector(torch.tensor([output]), return_dict=True).z_score

    assert z_score(watermark=True) > 4 > z_score(watermark=False)
