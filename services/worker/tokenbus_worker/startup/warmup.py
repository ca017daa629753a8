"""The warm-up: dummy steps that launch every variant of every kernel, so that no request waits for a compiler.

A backend picks a kernel's tiles by the size of a step, and Triton compiles a kernel again when an integer argument is 1
or a multiple of 16. The warm-up knows no kernel: it sweeps the sizes of steps up to the worker's limits.
"""

from tokenbus_common.images.config import VisionConfig
from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.steps import Step
from tokenbus_worker.arithmetic import cdiv
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.runner.embedding.runner import EmbeddingRunner
from tokenbus_worker.runner.model_runner import PROMPT_LOGPROBS_CHUNK_SIZE, ModelRunner
from tokenbus_worker.startup.dummy_steps import dummy_steps
from tokenbus_worker.startup.limits import BatchLimits
from tokenbus_worker.startup.vision import encode_blank_image
from tokenbus_worker.vision.encoder import ImageEncoder

CPU_QUERY_LEN = 2  # A CPU compiles nothing, so one short prompt is enough.
TRITON_DIVISOR = 16
# In pixels. Small images give the vision encoder's matmuls other tiles than the memory profile's large one does.
SMALL_IMAGE_SIDES = (32, 128, 256)


def warm_up(runner: ModelRunner, model_info: ModelInfo, limits: BatchLimits, device: Device) -> None:
    """The runner's cache needs only one block and one state, which all dummy sequences share."""
    max_query_len = max(1, model_info.max_total_tokens - 2)  # leaves room for a decode and its sampled token
    if device.place.type == "cpu":
        for step in _prefill_and_decode([min(CPU_QUERY_LEN, max_query_len)], model_info):
            runner.launch(step).wait_result()
        runner.clear_sequences()
        return

    for query_lens in sweep_batches(limits, max_query_len):
        prefill, decode = _prefill_and_decode(query_lens, model_info)
        # Prompt logprobs and draft tokens give the LM head more rows than the step has sequences.
        if len(query_lens) == 1 and query_lens[0] <= max(PROMPT_LOGPROBS_CHUNK_SIZE, limits.max_spec_step_tokens):
            prefill = _with_sequence_fields(prefill, {"wants_prompt_logprobs": True})
        if runner.spec_decoder and max(query_lens) < max_query_len:
            decode = decode.model_copy(update={"num_lookahead_tokens": dict.fromkeys(decode.sequence_ids, 1)})
        runner.launch(prefill).wait_result()
        runner.launch(decode).wait_result()
        runner.clear_sequences()


def warm_up_images(runner: ModelRunner, encoder: ImageEncoder, vision: VisionConfig, device: Device) -> None:
    """One step with one token of an image is enough, since no size of a step changes the kernels that images add."""
    if device.place.type == "cpu":
        return
    outputs = [encode_blank_image(encoder, side) for side in SMALL_IMAGE_SIDES]
    image_id = 0
    encoder.outputs[image_id] = outputs[0][:1]
    prefill, _ = dummy_steps([2], vocab_size=1, num_blocks=1)
    with_image: dict[str, object] = {
        "token_ids": [vision.image_token_id, 0],
        "images": [PromptImage(digest="", start=0, end=1, num_tokens=1, grid=(1, 1))],
        "image_ids": [image_id],
    }
    runner.launch(_with_sequence_fields(prefill, with_image)).wait_result()
    runner.clear_sequences()
    encoder.clear()


def warm_up_encoder(runner: EmbeddingRunner, model_info: ModelInfo, limits: BatchLimits, device: Device) -> None:
    if device.place.type == "cpu":
        return
    for query_lens in sweep_batches(limits, max_query_len=model_info.max_input_tokens):
        step, _ = dummy_steps(query_lens, vocab_size=model_info.vocab_size, num_blocks=1)
        runner.launch(step).wait_result()


def sweep_batches(limits: BatchLimits, max_query_len: int) -> list[list[int]]:
    """Batches, each as its sequences' numbers of tokens: every size of decode, and every size of prefill twice.

    A prefill's tokens belong once to as few sequences as possible, and once to as many.
    """
    max_num_seqs = min(limits.max_batch_size, limits.max_batch_tokens)
    max_num_tokens = min(limits.max_batch_tokens, max_num_seqs * max_query_len)
    shapes = {(num_seqs, num_seqs) for num_seqs in sweep_sizes(max_num_seqs)}
    for num_tokens in sweep_sizes(max_num_tokens):
        fewest_seqs = cdiv(num_tokens, max_query_len)
        most_seqs = max(fewest_seqs, min(max_num_seqs, num_tokens - 1))  # one token each would make it a decode
        shapes |= {(num_tokens, fewest_seqs), (num_tokens, most_seqs)}
    return [_split_evenly(num_tokens, num_seqs) for num_tokens, num_seqs in sorted(shapes)]


def sweep_sizes(limit: int) -> list[int]:
    """The first, the middle and the last size between every two powers of two, and the last sizes up to the limit."""
    sizes = {1, limit, limit - limit % TRITON_DIVISOR}
    for exponent in range(limit.bit_length()):
        power = 1 << exponent
        sizes |= {power + 1, power + power // 2, 2 * power}
    return sorted(size for size in sizes if 0 < size <= limit)


def _split_evenly(num_tokens: int, num_seqs: int) -> list[int]:
    query_len, num_longer = divmod(num_tokens, num_seqs)
    return [query_len + 1] * num_longer + [query_len] * (num_seqs - num_longer)


def _prefill_and_decode(query_lens: list[int], model_info: ModelInfo) -> tuple[Step, Step]:
    prompt_lens = [query_len + 1 for query_len in query_lens]
    return dummy_steps(prompt_lens, vocab_size=model_info.vocab_size, num_blocks=1)


def _with_sequence_fields(step: Step, fields: dict[str, object]) -> Step:
    new_sequences = [new.model_copy(update=fields) for new in step.new_sequences]
    return step.model_copy(update={"new_sequences": new_sequences})
