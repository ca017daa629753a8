"""Speculative decoding on an asynchronous device, through the real cores of scheduler and worker."""

import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
import transformers

from tests.models import FAMILY_SETTINGS, save_tiny_model
from tests.scheduler.driver import Driver
from tests.worker.workers import new_worker, start, welcome_for
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.steps import Step
from tokenbus_worker.batching.grammar_state import GrammarState
from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.devices.interface import Device, Download
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.sampling.processors.watermark import WatermarkProcessor

SETTINGS = FAMILY_SETTINGS["smollm3"] | {"tie_word_embeddings": False}
GRAMMAR = "start: /[a-c]+/"
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.4, "top_k": 3}


class AsyncDevice(Device):
    """Computes on the CPU, but its downloads are done only once they have been awaited."""

    place = torch.device("cpu")
    name = "asynchronous"
    backend = "cpu"  # which is batch-invariant, so that any change of a token is a fault
    is_asynchronous = True
    draft_rows = 16

    def __init__(self, settings, group):
        super().__init__(settings, None)
        self.launching = None  # the number of the step that is being launched
        self.events = defaultdict(list)  # by step: what happened during its launch, in order

    @staticmethod
    def present():
        return True

    def room(self, largest_step=None):
        return 1 << 30

    def note(self, event):
        if self.launching is not None:
            self.events[self.launching].append(event)

    def download(self, numbers):
        values = numbers.tolist()
        step_number = self.launching
        is_done = False

        def wait():
            nonlocal is_done
            if not is_done:
                self.note(f"wait for step {step_number}")
            is_done = True
            return values

        return Download(done=lambda: is_done, wait=wait)


@dataclass
class Run:
    events: dict[int, list[str]]
    token_ids: dict[int, list[int]] = field(default_factory=lambda: defaultdict(list))  # by the request's seed
    logprobs: dict[int, list] = field(default_factory=lambda: defaultdict(list))
    outcomes: Counter = field(default_factory=Counter)  # of drafts
    steps: list[Step] = field(default_factory=list)

    def record(self, result, running_ids):
        """A token of a sequence that is no longer running is left out, as it is by the scheduler."""
        seeds = {new.sequence_id: new.sampling.seed for step in self.steps for new in step.new_sequences}
        for row, (sequence_id, token_id) in enumerate(zip(result.sequence_ids, result.token_ids, strict=True)):
            if sequence_id in running_ids:
                self.token_ids[seeds[sequence_id]].append(token_id)
                self.logprobs[seeds[sequence_id]].append(result.logprobs.get(row))
        for sequence_id, draft_len in result.num_draft_tokens.items():
            num_accepted = result.sequence_ids.count(sequence_id) - 1
            self.outcomes["whole" if num_accepted == draft_len else "part" if num_accepted > 0 else "none"] += 1


def noting(device, owner, name, event):
    original = getattr(owner, name)

    def method(*arguments, **options):
        device.note(event)
        return original(*arguments, **options)

    return mock.patch.object(owner, name, method)


def serve(folder, requests, max_tokens=40, num_blocks=None, **settings):
    """Run the requests in three slots, with two steps in flight. Every request has its index as its seed."""
    with mock.patch("tokenbus_worker.core.open_device", side_effect=AsyncDevice):
        worker = new_worker(threads=1, **settings)
    device = worker._context.device
    capacity = start(worker, welcome_for(folder, max_batch_size=3, max_batch_tokens=24)).capacity
    driver = Driver().add_worker(**dict(capacity) | {"num_blocks": num_blocks or capacity.num_blocks})
    for seed, request in enumerate(requests):
        prompt = random.Random(seed // 2).choices(range(4), k=20)  # Two requests share a prefix.
        driver.submit(prompt, max_tokens + 3 * seed, seed=seed, **request)

    original_launch = ModelRunner.launch

    def launch(runner, step):
        device.launching = step.number
        in_flight = original_launch(runner, step)
        device.launching = None
        return in_flight

    run = Run(device.events)
    with (
        mock.patch.object(ModelRunner, "launch", launch),
        noting(device, GraphRunner, "forward", "forward"),
        noting(device, GrammarState, "compute_next_bitmasks", "bitmasks"),
        noting(device, WatermarkProcessor, "apply", "watermark"),
    ):
        now = 0
        while (steps := driver.take(Step)) or worker.poll_timeout() == 0:
            now += 10  # so long that the worker stops polling a lone step
            run.steps += steps
            for step in steps:
                worker.receive(HUB, step, now)
            for _, result in worker.tick(now):
                run.record(result, driver.group().running)
                driver.send("worker", result)
    assert len(run.token_ids) == len(requests)
    return run


def waits(run):
    return [event for events in run.events.values() for event in events if event.startswith("wait")]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A model with a sliding window, whose few likely tokens make n-grams recur, and a noisy copy as draft model."""
    target = save_tiny_model(tmp_path_factory.mktemp("target"), "smollm3", **SETTINGS)
    draft = tmp_path_factory.mktemp("draft")
    model = transformers.AutoModelForCausalLM.from_pretrained(target).requires_grad_(False)
    model.lm_head.weight[4:] *= 0.02
    model.save_pretrained(target)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.02
    model.save_pretrained(draft)
    transformers.AutoTokenizer.from_pretrained(target).save_pretrained(draft)
    return target, {"ngram": {}, "draft model": {"draft_model": str(draft)}}


@pytest.mark.parametrize("drafter", ["ngram", "draft model"])
@pytest.mark.parametrize("sampling", [GREEDY, SAMPLED], ids=["greedy", "sampled"])
def test_drafts_change_no_token_and_no_launch_waits(models, drafter, sampling):
    folder, drafters = models
    requests = [sampling, sampling | {"logprobs": 2}] * 3
    plain = serve(folder, requests, speculate=0)
    drafted = serve(folder, requests, speculate=4, **drafters[drafter])
    assert drafted.token_ids == plain.token_ids
    assert drafted.logprobs == plain.logprobs
    assert set(drafted.outcomes) == {"whole", "part", "none"}
    assert len(drafted.steps) < len(plain.steps)
    assert waits(drafted) == []


@pytest.mark.parametrize("drafter", ["ngram", "draft model"])
def test_logits_processors_wait_only_once_the_forward_pass_is_queued(models, drafter):
    folder, drafters = models
    requests = [
        SAMPLED | {"frequency_penalty": 0.05, "repetition_penalty": 1.05},
        SAMPLED,
        SAMPLED | {"grammar": GRAMMAR},
        SAMPLED | {"watermark": True},
        GREEDY | {"grammar": GRAMMAR, "logprobs": 1},
        GREEDY | {"logit_bias": {2: 1}, "min_tokens": 10},
    ]
    plain = serve(folder, requests, speculate=0)
    drafted = serve(folder, requests, speculate=4, **drafters[drafter])
    assert drafted.token_ids == plain.token_ids
    assert drafted.outcomes["none"]
    assert waits(drafted)
    for number, events in drafted.events.items():
        order = ["forward", f"wait for step {number - 1}", "bitmasks", "watermark", f"wait for step {number}"]
        assert events == sorted(events, key=order.index)
    assert any({"bitmasks", "watermark"} <= set(events) for events in drafted.events.values())


def test_stops_and_preemption_change_no_token(models):
    folder, drafters = models
    unstopped = serve(folder, [SAMPLED] * 6, speculate=0).token_ids
    # A request stops at the last token that is new to it.
    stop_token_ids = [list(dict.fromkeys(unstopped[seed]))[-1] for seed in range(6)]
    requests = [SAMPLED | {"stop_ids": [token_id]} for token_id in stop_token_ids]
    drafted = serve(folder, requests, num_blocks=8, speculate=4, **drafters["draft model"])
    assert sum(len(step.new_sequences) for step in drafted.steps) > 6
    for seed, stop_token_id in enumerate(stop_token_ids):
        assert drafted.token_ids[seed] == unstopped[seed][: unstopped[seed].index(stop_token_id) + 1]
