"""Every family that sees, against transformers: the real tokenizer's work, scheduler and worker, in one process."""

import copy
import functools
import json
import shutil
import time
from collections import Counter

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.system.in_process import SECONDS_PER_TURN, InProcessBus
from tests.vision_models import IMAGE_ID, VISION_MODELS, file_of, image_processor, random_picture, save_vision_model
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.images import DIGEST_URL_PREFIX, GetImage, ImageBytes, image_digest
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode, Failed, MetricEvent
from tokenbus_common.protocol.steps import StepResult
from tokenbus_common.settings import ModelSettings, SharedSettings
from tokenbus_scheduler.sequence import Sequence
from tokenbus_tokenizer.input_processor import InputProcessor
from tokenbus_worker.vision import slices

PICTURES = {"wide": random_picture(70, 30), "tall": random_picture(25, 60, seed=1), "twin": random_picture(70, 30, 2)}
FILES = {name: file_of(picture) for name, picture in PICTURES.items()}
DIGESTS = {name: image_digest(data) for name, data in FILES.items()}
TWO_PICTURES = ["First look at this picture, and then at the next: ", "wide", " and ", "tall", "What differs, and why?"]


class Pipeline(InProcessBus):
    """It also does the tokenizer's work, and answers the worker's pulls of pictures."""

    def __init__(self, folder, shared=None, max_total_tokens=640, lora_adapters=None, **worker_settings):
        files = ModelFiles(str(folder), None)
        model_settings = ModelSettings(max_total_tokens=max_total_tokens, lora_adapters=lora_adapters)
        self.model = read_model_info(files, "model", model_settings)
        self.processor = InputProcessor(files, self.model)
        self.num_cached_tokens = {}
        self.num_draft_tokens = 0
        self.failures = []
        self.num_pulls = Counter()
        super().__init__(self.model, shared or SharedSettings(), **{"kv_cache_tokens": 2000, **worker_settings})

    def observe(self, message):
        if isinstance(message, StartOutput):
            self.num_cached_tokens[message.route.attempt] = message.num_cached_tokens
        elif isinstance(message, MetricEvent):
            self.num_draft_tokens += message.num_draft_tokens
        elif isinstance(message, Failed):
            self.failures.append(message.message)

    def submit(self, parts, max_tokens=20):
        """Each part is a picture's name, or text. Returns the Submit."""
        content = [
            {"type": "image_url", "image_url": {"url": DIGEST_URL_PREFIX + DIGESTS[part]}}
            if part in PICTURES
            else {"type": "text", "text": part}
            for part in parts
        ]
        banned = dict.fromkeys(range(IMAGE_ID, 333), -100)  # transformers would take a placeholder for an image's
        sampling = {"max_tokens": max_tokens, "seed": 1, "logprobs": 0, "logit_bias": banned}
        request = InferenceRequest(chat={"messages": [{"role": "user", "content": content}]}, sampling=sampling)
        sizes = {DIGESTS[name]: picture.size for name, picture in PICTURES.items()}
        message = Encode(route=self.new_route(), request=request, recovery_timeout=9, image_sizes=sizes)
        submit = self.processor.process(message, self.processor.render(request))
        if self.model.adapters:
            submit = submit.model_copy(update={"adapter": self.model.adapters[0]})
        self.tell_scheduler("tokenizer", submit)
        return submit

    def run_worker_once(self):
        self.now += SECONDS_PER_TURN
        if not self.worker_inbox:
            time.sleep(min(self.worker.poll_timeout(), 0.001))
        outbox = self.worker.receive(HUB, self.worker_inbox.popleft(), self.now) if self.worker_inbox else []
        outbox += self.worker.tick(self.now)
        for _, sent in outbox:
            if isinstance(sent, GetImage):
                (name,) = [name for name, digest in DIGESTS.items() if digest == sent.digest]
                self.num_pulls[name] += 1
                self.worker_inbox.append(ImageBytes(digest=sent.digest, data=FILES[name]))
            else:
                self.tell_scheduler(self.worker_id, sent)
        return [sent for _, sent in outbox]

    def run(self, until=lambda: False):
        deadline = time.monotonic() + 600
        while self.scheduler.sequences and not until():
            assert time.monotonic() < deadline, "it hangs"
            self.run_worker_once()

    def serve(self, parts, **options):
        submit = self.submit(parts, **options)
        self.run()
        assert self.failures == []
        return submit, self.replies[submit.route.attempt]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(model_type):
        folder = tmp_path_factory.mktemp(model_type)
        return folder, save_vision_model(folder, model_type)

    return save


def expected_logprobs(model, model_type, prompt_ids, reply_ids, pictures):
    inputs = dict(image_processor(model_type)(images=pictures, return_tensors="pt"))
    for name in ("rows", "cols", "num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    input_ids = torch.tensor([prompt_ids + reply_ids])
    if "smolvlm" not in model_type and model_type != "idefics3":
        inputs["token_type_ids" if model_type == "gemma3" else "mm_token_type_ids"] = (input_ids == IMAGE_ID).long()
    logits = model(input_ids=input_ids, **inputs).logits[0, len(prompt_ids) - 1 : -1]
    return logits.log_softmax(-1)[range(len(reply_ids)), reply_ids].tolist()


def assert_matches_transformers(folder, model, model_type, tolerance, **settings):
    submit, reply = Pipeline(folder, **settings).serve(TWO_PICTURES, max_tokens=6)
    reply_ids, logprobs = map(list, zip(*reply, strict=True))
    pictures = [PICTURES["wide"], PICTURES["tall"]]
    expected = expected_logprobs(model, model_type, submit.prompt_token_ids, reply_ids, pictures)
    assert logprobs == pytest.approx(expected, abs=tolerance)


@pytest.mark.parametrize(("backend", "tolerance"), [("reference", 1e-3), ("cpu", 0.02)])
@pytest.mark.parametrize("model_type", VISION_MODELS)
def test_two_pictures_are_seen_as_transformers_sees_them(saved, model_type, backend, tolerance):
    assert_matches_transformers(
        *saved(model_type), model_type, tolerance, backend=backend, shared=SharedSettings(max_batch_tokens=23)
    )


@pytest.mark.slow
@pytest.mark.gpu
@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_the_triton_backend_sees_the_same(saved, model_type):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    shared = SharedSettings(max_batch_size=2, max_batch_tokens=64)
    assert_matches_transformers(
        *saved(model_type), model_type, 0.02, device=device, backend="triton", cuda_graphs="0", shared=shared
    )


@pytest.mark.parametrize("model_type", ["idefics3", "gemma3", "gemma4", "qwen3_vl", "qwen3_5"])
def test_no_batch_chunking_cache_hit_or_kill_changes_a_bit(saved, model_type):
    folder, _ = saved(model_type)
    prompts = [
        TWO_PICTURES,
        ["twin", *TWO_PICTURES[2:]],
        ["wide", *TWO_PICTURES[2:]],
        ["No picture."],
        ["tall", "tall"],
    ]
    plain = Pipeline(folder, speculate=0)
    expected = []
    for parts in prompts:
        plain.scheduler._reset_cache(epoch=len(expected) + 1)
        expected.append(plain.serve(parts)[1])
    assert expected[1] != expected[2]

    busy = Pipeline(folder, SharedSettings(max_batch_size=4, max_batch_tokens=9), kv_cache_tokens=400, threads=2)
    attempts = [busy.submit(parts).route.attempt for parts in prompts * 2]
    busy.run(until=lambda: len(busy.replies[attempts[0]]) > 3)
    busy.kill_worker()
    busy.run()
    assert [busy.replies[attempt] for attempt in attempts] == expected * 2


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl", "qwen3_5"])
def test_an_adapter_applies_to_a_pictures_tokens_as_in_peft(saved, tmp_path, model_type):
    import peft  # The GPU checks run without it.

    folder, model = saved(model_type)
    targets = r".*language_model.*\.(q_proj|v_proj|down_proj)"
    torch.manual_seed(0)
    tuned = peft.get_peft_model(
        copy.deepcopy(model), peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
    )
    tuned.save_pretrained(tmp_path, save_embedding_layers=False)
    assert_matches_transformers(folder, tuned.merge_and_unload(), model_type, 0.02, lora_adapters=f"tuned={tmp_path}")


@pytest.mark.parametrize("model_type", ["gemma3", "qwen3_vl"])
def test_a_draft_model_changes_no_bit_with_8_bit_weights_and_cache(saved, model_type):
    folder, _ = saved(model_type)
    numerics = {"quantize": "int8", "kv_cache_dtype": "int8"}
    _, expected = Pipeline(folder, speculate=0, **numerics).serve(TWO_PICTURES, max_tokens=40)
    drafting = Pipeline(folder, SharedSettings(max_batch_tokens=23), draft_model=str(folder), speculate=3, **numerics)
    assert drafting.serve(TWO_PICTURES, max_tokens=40)[1] == expected
    assert drafting.num_draft_tokens > 0


def test_the_next_turn_encodes_nothing_again_and_another_picture_hits_only_the_text_before_it(saved):
    pipeline = Pipeline(saved("qwen3_vl")[0])
    first, _ = pipeline.serve(TWO_PICTURES)
    pipeline.worker._image_encoder.outputs.clear()  # so that only the KV cache can spare the encoder
    longer, _ = pipeline.serve([*TWO_PICTURES, "And what is alike?"])
    assert pipeline.num_pulls == {"wide": 1, "tall": 1}
    assert pipeline.num_cached_tokens[longer.route.attempt] > first.images[-1].end
    other, _ = pipeline.serve([TWO_PICTURES[0], "twin"])
    assert pipeline.num_cached_tokens[other.route.attempt] == first.images[0].start // 16 * 16


def test_a_stream_goes_on_between_the_slices_of_an_encoding(saved, monkeypatch):
    monkeypatch.setattr(slices, "SLICE_SECONDS", 0)
    monkeypatch.setattr(slices, "MAX_PIECE_FLOPS", 1)
    folder, _ = saved("qwen3_vl")
    pipeline = Pipeline(folder)
    stream = pipeline.submit(["Go on."], max_tokens=600).route.attempt
    pipeline.run(until=lambda: pipeline.replies[stream])
    submit = pipeline.submit(TWO_PICTURES, max_tokens=6)
    encoder = pipeline.worker._image_encoder
    num_steps = 0
    while len(encoder.outputs) < 2:
        is_encoding = any(job.call for job in encoder._jobs.values())
        num_steps += is_encoding * sum(isinstance(sent, StepResult) for sent in pipeline.run_worker_once())
    assert num_steps > 10
    pipeline.run(until=lambda: len(pipeline.replies[submit.route.attempt]) == 6)
    reply_ids, logprobs = map(list, zip(*pipeline.replies[submit.route.attempt], strict=True))
    pictures = [PICTURES["wide"], PICTURES["tall"]]
    expected = expected_logprobs(saved("qwen3_vl")[1], "qwen3_vl", submit.prompt_token_ids, reply_ids, pictures)
    assert logprobs == pytest.approx(expected, abs=0.02)


def test_a_suspect_of_crashes_takes_the_encoders_room_from_a_prefill(saved, monkeypatch):
    pipeline = Pipeline(saved("gemma4")[0], SharedSettings(max_batch_size=4, max_batch_tokens=9), max_total_tokens=170)
    prefill = pipeline.submit(["A long text comes first, so that the picture has to wait.", "wide"], max_tokens=4)
    groups = pipeline.scheduler.membership.groups
    pipeline.run(until=lambda: any(group.running for group in groups.values()))
    monkeypatch.setattr(Sequence, "is_isolated", property(lambda sequence: len(sequence.images) == 2))
    suspect = pipeline.submit(["tall", "twin"], max_tokens=4)
    assert sum(image.num_tokens for image in prefill.images + suspect.images) > 170
    pipeline.run(until=lambda: pipeline.now > 5)
    assert [len(reply) for reply in pipeline.replies.values()] == [4, 4]


def test_a_tower_that_is_stored_in_another_type_computes_in_the_text_models(saved, tmp_path):
    tensors = load_file(saved("qwen3_vl")[0] / "model.safetensors")
    replies = []
    for dtype in (torch.bfloat16, torch.float32):
        folder = shutil.copytree(saved("qwen3_vl")[0], tmp_path / str(dtype))
        tower = {name: each.bfloat16().to(dtype) for name, each in tensors.items() if "visual" in name}
        save_file(tensors | tower, folder / "model.safetensors")
        replies.append(Pipeline(folder).serve(["wide"], max_tokens=2)[1])
    assert replies[0] == replies[1]


def remove_vision_weights(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    save_file({name: each for name, each in tensors.items() if "visual" not in name}, folder / "model.safetensors")


def spoil_vision_config(folder):
    config = json.loads((folder / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "unknown"
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("spoil", [remove_vision_weights, spoil_vision_config])
def test_a_checkpoint_with_no_usable_tower_serves_text_and_refuses_images(saved, tmp_path, spoil):
    shutil.copytree(saved("qwen3_vl")[0], tmp_path, dirs_exist_ok=True)
    spoil(tmp_path)
    pipeline = Pipeline(tmp_path)
    assert len(pipeline.serve(["Hello"])[1]) == 20
    pipeline.submit(["wide"])
    pipeline.run()
    (failure,) = pipeline.failures
    assert "vision encoder" in failure
