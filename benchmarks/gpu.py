"""The GPU figures: random bf16 weights, streamed over HTTP, beside transformers' `generate` on the same GPU."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import transformers

from benchmarks.server import Server, serving
from benchmarks.table import print_header, print_row
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load

LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
QWEN3_06B = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}
NUM_LONG_PROMPT_TOKENS = 4096
ONE_STREAM = Load(requests=1, concurrency=1, prompt_tokens=(32, 32), reply_tokens=(256, 256))
LONG_PROMPT = replace(ONE_STREAM, prompt_tokens=(NUM_LONG_PROMPT_TOKENS, NUM_LONG_PROMPT_TOKENS), reply_tokens=(1, 1))
CROWD = Load(requests=256, concurrency=256, prompt_tokens=(100, 1024), reply_tokens=(100, 1024))
GENERATE_BATCH_SIZE = 128  # The whole crowd in one padded batch would not leave room for generate's copies.
PAD_TOKEN_ID = 0


class TimedRun(NamedTuple):
    jobs: list[Job]
    seconds: float


@contextmanager
def serving_random_weights(config: dict[str, Any]) -> Iterator[Server]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with serving(folder, "--load-format random --dtype bfloat16") as server:
            yield server


def time_server(server: Server, load: Load, num_rounds: int) -> list[TimedRun]:
    runs = []
    for index in range(1 + num_rounds):
        seed = f"{load} {index}"
        seconds = run_load(server.http_url, load, random.Random(seed)).seconds
        runs.append(TimedRun(load.jobs(random.Random(seed)), seconds))
    return runs[1:]  # The first round is a warm-up.


def time_generate(model: Any, jobs: list[Job]) -> TimedRun:
    """All jobs go in one batch, padded to the longest prompt and the longest reply."""
    prompt_length = max(len(job.prompt) for job in jobs)
    reply_length = max(job.length for job in jobs)
    padded_prompts = [[PAD_TOKEN_ID] * (prompt_length - len(job.prompt)) + job.prompt for job in jobs]
    input_ids = torch.tensor(padded_prompts, device="cuda")
    options = {
        "attention_mask": input_ids != PAD_TOKEN_ID,
        "do_sample": False,
        "pad_token_id": PAD_TOKEN_ID,
        "eos_token_id": None,
    }
    model.generate(input_ids, max_new_tokens=min(2, reply_length), **options)  # A warm-up.
    torch.cuda.synchronize()
    start_time = time.perf_counter()
    model.generate(input_ids, max_new_tokens=reply_length, **options).cpu()
    return TimedRun(jobs, time.perf_counter() - start_time)


def random_model(config: dict[str, Any]) -> Any:
    # With cuDNN's attention, generate would build a new plan for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        model_config = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(model_config, dtype=torch.bfloat16).eval()


def matmul_flops_per_second() -> float:
    size = 8192
    num_repeats = 20
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    (left @ right).sum().item()  # A warm-up.
    start_time = time.perf_counter()
    for _ in range(num_repeats):
        left @ right
    torch.cuda.synchronize()
    return 2 * size**3 * num_repeats / (time.perf_counter() - start_time)


def prefill_flops(config: dict[str, Any], num_tokens: int) -> float:
    """The layers' matrices for every token, and the causal half of attention."""
    query_size = config["num_attention_heads"] * config["head_dim"]
    kv_size = config["num_key_value_heads"] * config["head_dim"]
    num_layer_weights = config["hidden_size"] * (2 * query_size + 2 * kv_size + 3 * config["intermediate_size"])
    matrix_flops = 2 * num_layer_weights * num_tokens
    attention_flops = 2 * query_size * num_tokens**2
    return float(config["num_hidden_layers"] * (matrix_flops + attention_flops))


def format_speed(*runs: TimedRun) -> str:
    speeds = [sum(job.length for job in run.jobs) / run.seconds for run in runs]
    return f"{median(speeds):,.0f} tokens/s"


def format_prefill(matmul_rate: float, *runs: TimedRun) -> str:
    seconds = median(run.seconds for run in runs)
    share = prefill_flops(LLAMA_8B, NUM_LONG_PROMPT_TOKENS) / seconds / matmul_rate
    return f"{1000 * seconds:.0f} ms, {share:.0%} of the matmul rate"


def main() -> None:
    with serving_random_weights(LLAMA_8B) as server:
        streams = time_server(server, ONE_STREAM, num_rounds=3)
        prefills = time_server(server, LONG_PROMPT, num_rounds=7)
    with serving_random_weights(QWEN3_06B) as server:
        crowds = time_server(server, CROWD, num_rounds=3)

    matmul_rate = matmul_flops_per_second()
    model = random_model(LLAMA_8B)
    baseline_stream = time_generate(model, streams[0].jobs)
    baseline_prefill = time_generate(model, prefills[0].jobs)
    del model
    baseline_crowd = time_generate(random_model(QWEN3_06B), crowds[0].jobs[:GENERATE_BATCH_SIZE])

    device_name = torch.cuda.get_device_name()
    print(f"{device_name}, torch {torch.__version__}, bf16 matmul at {matmul_rate / 1e12:.0f} TFLOP/s\n")
    print_header("load", "tokenbus", "transformers")
    print_row("Llama-3.1-8B's shape, one stream", format_speed(*streams), format_speed(baseline_stream))
    print_row(
        f"the same, a {NUM_LONG_PROMPT_TOKENS:,}-token prompt",
        format_prefill(matmul_rate, *prefills),
        format_prefill(matmul_rate, baseline_prefill),
    )
    print_row("Qwen3-0.6B's shape, 256 requests", format_speed(*crowds), format_speed(baseline_crowd))


if __name__ == "__main__":
    main()
