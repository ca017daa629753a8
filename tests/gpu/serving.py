"""A whole worker on the stand-in GPU, which the real scheduler drives through requests of every size and kind."""

import itertools
import math
import random
import tempfile
from collections import deque
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from PIL import Image

from tests.gguf_blocks import random_gguf_weight
from tests.gpu.cases import EOS_TOKEN_ID, PIXELS_PER_TOKEN_SIDE
from tests.gpu.stand_in import DOWNLOADED_VALUE, stand_in_gpu
from tests.gpu.stand_in_tower import tower_on_meta
from tests.scheduler.driver import hello
from tests.vision_models import file_of
from tests.worker.workers import welcome_for
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import HUB, MemberInfo, Ready
from tokenbus_common.protocol.images import GetImage, ImageBytes, PromptImage, image_digest
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_common.protocol.scheduling import Failed, Submit
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_common.settings import ModelSource, RankSettings, WorkerSettings
from tokenbus_scheduler.core import Scheduler
from tokenbus_worker.core import Worker
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.weights.checkpoint import RandomCheckpoint

MAX_TOTAL_TOKENS = 10_000  # more than a step holds, so that a prompt can be chunked
KV_CACHE_TOKENS = 16_384  # so few that blocks are swapped
SWAP_SPACE_GIB = 1  # which is never touched
SAMPLING_FEATURES = [
    {"temperature": 0},
    {"top_k": 40, "top_p": 0.9, "min_p": 0.1, "seed": 1},
    {"logprobs": 5},
    {"repetition_penalty": 1.1, "presence_penalty": 0.5, "frequency_penalty": 0.5},
    {"logit_bias": {3: 1.0}, "min_tokens": 2},
    {"watermark": True},
]


@dataclass(frozen=True)
class Served:
    kernels: list  # of the whole run, as `UncompiledKernel`s
    late_kernels: list[str]  # those that were first launched after the worker was ready
    features: set[str]  # the fields that some step, new sequence or result has filled
    step_sizes: set[int]  # in tokens


def serve_case(case, capability, num_random_waves):
    """Raises `SyncError` if a step or a graph makes the host wait for the device."""
    with tempfile.TemporaryDirectory() as folder, stand_in_gpu(capability, compiles=False) as device, tower_on_meta():
        with _loading_on(device), _storing_as_gguf(case.gguf_types or {}):
            cluster = _Cluster(case, Path(folder))
        num_ready_kernels = len(device.driver.kernels)
        with device.sync_check:
            if not case.is_embedding_model:
                _serve_features(cluster)
            if case.vision:
                _serve_images(cluster, case.vision.grids)
            _serve_sizes(cluster, num_random_waves)
    kernels = device.driver.kernels
    late_kernels = [kernel.describe() for kernel in kernels[num_ready_kernels:]]
    return Served(kernels, late_kernels, cluster.features, cluster.step_sizes)


@contextmanager
def _loading_on(device):
    """Leaves out what needs values: the self-check, and the few weights that loading reads."""
    load_parameter = WeightLoader.parameter

    def parameter(loader, name, *shape, **options):
        return torch.tensor([0.5]) if name.endswith("layer_scalar") else load_parameter(loader, name, *shape, **options)

    replacements = {
        "tokenbus_worker.core.open_device": lambda *_: device,
        "tokenbus_worker.startup.builder.check_kernels": lambda *_: None,
        "tokenbus_worker.startup.embedding.check_kernels": lambda *_: None,
        "tokenbus_worker.startup.embedding.check_encoder_kernels": lambda *_: None,
        "tokenbus_worker.startup.embedding._native_checkpoint": lambda *_: RandomCheckpoint(
            torch.bfloat16, device.place
        ),
        "tokenbus_worker.layers.loader.WeightLoader.parameter": parameter,  # for Gemma 4
        "torch.equal": lambda *_: True,  # Under GPTQ's act-order, fused layers have one order of columns.
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(mock.patch(name, replacement))
        yield


def _storing_as_gguf(gguf_types):
    random_linear = RandomCheckpoint.linear

    def linear(checkpoint, name, out_features, in_features):
        type_name = next((type_name for key, type_name in gguf_types.items() if key in name), None)
        if type_name is None:
            return random_linear(checkpoint, name, out_features, in_features)
        one_row = random_gguf_weight(type_name, 1, in_features)
        rows = {field: row.to("meta").repeat(out_features, 1) for field, row in one_row.row_tensors().items()}
        return one_row.with_tensors(rows)

    return mock.patch.object(RandomCheckpoint, "linear", linear)


def _serve_features(cluster):
    for sampling in SAMPLING_FEATURES:
        cluster.submit(40, **sampling)
    cluster.submit(300, logprobs=2, echo=True)
    cluster.submit(40, bad_word_token_ids=[[3], [4, 5]])
    if cluster.model.eos_token_ids:
        cluster.submit(40, grammar="start: /[a-z]+/")
    cluster.run()

    # The first prompt leaves the device for the host, and comes back.
    first_prompt = cluster.submit(2000)
    cluster.run()
    for _ in range(2):
        cluster.submit(MAX_TOTAL_TOKENS - 100)
        cluster.run()
    cluster.submit_tokens([*first_prompt, 0])
    cluster.run()


def _serve_images(cluster, grids):
    """Each image alone, and then others of those sizes together, beside a stream."""
    for grid in grids:
        cluster.submit_images([grid])
        cluster.run()
    cluster.submit(40, max_tokens=20)
    cluster.submit_images(grids)
    cluster.run()


def _serve_sizes(cluster, num_random_waves):
    """The sizes are drawn evenly over their orders of magnitude, with no knowledge of those of the warm-up."""
    capacity = cluster.capacity
    cluster.submit_wave(capacity.max_batch_size, capacity.max_batch_tokens)
    cluster.submit_wave(num_requests=1, num_tokens=1)
    draw = cluster.random.random
    for _ in range(num_random_waves):
        num_tokens = round(capacity.max_batch_tokens ** draw())
        num_requests = round(min(capacity.max_batch_size, num_tokens) ** draw())
        if num_tokens > 16 and draw() < 0.3:
            num_tokens -= num_tokens % 16
        cluster.submit_wave(min(num_requests, num_tokens), num_tokens)


class _Cluster:
    """A scheduler and one worker, which is ready once this is built."""

    def __init__(self, case, folder):
        model_flags, worker_flags = case.write_files(folder)
        if not case.is_embedding_model:
            model_flags["max_total_tokens"] = MAX_TOTAL_TOKENS
            worker_flags |= {"kv_cache_tokens": KV_CACHE_TOKENS, "swap_space": SWAP_SPACE_GIB}
        welcome = welcome_for(folder, **model_flags)
        if case.vision:  # A scheduler offers no images with random weights.
            welcome = welcome.model_copy(update={"model": welcome.model.model_copy(update={"max_images": 100})})
        self._vision_config = ModelFiles(str(folder), None).vision_config()
        self._image_files = {}  # by digest
        self.model = welcome.model
        self.random = random.Random(0)
        self.features = set()
        self.step_sizes = set()
        self._attempts = itertools.count()
        self._scheduler = Scheduler(welcome, MemberInfo(role="scheduler", id=HUB, host="", pid=0))
        self._worker = Worker(ModelSource(), WorkerSettings(**worker_flags, **case.settings), RankSettings())
        self._inbox = deque()  # the scheduler's, as (sender, message)
        for role in ("gateway", "detokenizer"):
            self._inbox += [(role, hello(role)), (role, Ready())]
        self._inbox.append(("worker", hello("worker")))
        self.run()

    def submit(self, prompt_len, **options):
        """Returns the prompt. It shares no block with another, and ends in a run from which n-grams are drafted."""
        prompt = [DOWNLOADED_VALUE] * min(prompt_len, self.model.max_input_tokens)
        prompt[0] = self.random.randrange(self.model.vocab_size)
        self.submit_tokens(prompt, **options)
        return prompt

    def submit_images(self, grids):
        """One prompt, with a new image for each grid."""
        prompt = [DOWNLOADED_VALUE]
        images = []
        for rows, columns in grids:
            size = (columns * PIXELS_PER_TOKEN_SIDE, rows * PIXELS_PER_TOKEN_SIDE)
            file = file_of(Image.new("L", size, color=len(self._image_files)))
            digest = image_digest(file)
            self._image_files[digest] = file
            start = len(prompt)
            num_tokens = rows * columns
            end = start + num_tokens
            images.append(PromptImage(digest=digest, start=start, end=end, num_tokens=num_tokens, grid=(rows, columns)))
            prompt += [self._vision_config.image_token_id] * num_tokens + [DOWNLOADED_VALUE]
        self.submit_tokens(prompt, images=images)

    def submit_tokens(self, prompt, max_tokens=4, grammar=None, bad_word_token_ids=(), images=(), **sampling):
        attempt = next(self._attempts)
        submit = Submit(
            route=Route(request_id="", attempt=attempt, gateway="gateway", detokenizer="detokenizer", tenant=""),
            prompt_token_ids=prompt,
            output_token_ids=[],
            sampling=SamplingParams(max_tokens=max_tokens, **sampling),
            stop_token_ids=[EOS_TOKEN_ID],
            bad_word_token_ids=bad_word_token_ids,
            recovery_timeout=60,
            grammar=grammar,
            images=images,
            adapter=self.model.adapters[0] if self.model.adapters and prompt[0] % 2 else None,
        )
        self._inbox.append(("tokenizer", submit))

    def submit_wave(self, num_requests, num_tokens):
        """Serves prompts of unlike lengths that have this many tokens together."""
        cuts = sorted(self.random.sample(range(1, num_tokens), num_requests - 1))
        for start, end in itertools.pairwise([0, *cuts, num_tokens]):
            self.submit(end - start, max_tokens=self.random.randint(1, 3))
        self.run()

    def run(self):
        """Passes messages until every request has ended."""
        while self._inbox or self._worker.poll_timeout() < math.inf:
            outbox = []
            while self._inbox:
                sender, message = self._inbox.popleft()
                self._note(message)
                outbox += self._scheduler.receive(sender, message, now=0)
            replies = []
            for receiver, message in outbox + self._scheduler.tick(now=0):
                self._note(message)
                if receiver == "worker":
                    replies += self._worker.receive(HUB, message, now=0)
            for _, reply in replies + self._worker.tick(now=0):
                if isinstance(reply, GetImage):
                    image = ImageBytes(digest=reply.digest, data=self._image_files[reply.digest])
                    self._worker.receive("gateway", image, now=0)
                else:
                    self._inbox.append(("worker", reply))

    def _note(self, message):
        assert not isinstance(message, Failed), message
        records = []
        if isinstance(message, Ready) and message.capacity:
            self.capacity = message.capacity
        elif isinstance(message, StepResult):
            records = [message]
        elif isinstance(message, Step):
            records = [message, *message.new_sequences]
            self.step_sizes.add(sum(message.num_scheduled_tokens))
        self.features |= {name for record in records for name, value in record if value}
