"""The GPU figures: random bf16 weights, streamed over HTTP, beside transformers' `generate` on the same card."""

import json
import random
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

import torch
import transformers

from benchmarks.server import serving
from tokenbus_cli.bench.load import Job, Load
from tokenbus_cli.bench.run import run_load

LLAMA_8B = {
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
    "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 131072, "rope_theta": 500000.0,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
                     "original_max_position_embeddings": 8192},
}  # fmt: skip
QWEN3_06B = {
    "model_type": "qwen3", "vocab_size": 151936, "hidden_size": 1024, "intermediate_size": 3072,
    "num_hidden_layers": 28, "num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 128,
    "max_position_embeddings": 40960, "rope_theta": 1000000.0, "tie_word_embeddings": True,
}  # fmt: skip
ONE_STREAM = Load(1, 1, (32, 32), (256, 256))
LONG_PROMPT = Load(1, 1, (4096, 4096), (1, 1))
CROWD = Load(256, 256, (100, 1024), (100, 1024))
GENERATE_BATCH = 128  # of the crowd, padded into one batch: all of it would not leave room for generate's copies


@contextmanager
def serving_shape(config: dict[str, Any]) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        with serving(folder, "--load-format random --dtype bfloat16") as (url, _):
            yield url


def served_seconds(url: str, load: Load, rounds: int) -> list[tuple[list[Job], float]]:
    """After a first round that is not counted."""
    seeds = [f"{load} {each}" for each in range(rounds + 1)]
    return [(load.jobs(random.Random(seed)), run_load(url, load, random.Random(seed)).seconds) for seed in seeds][1:]


def generate_seconds(model: Any, jobs: list[Job]) -> float:
    width, length = max(len(job.prompt) for job in jobs), max(job.length for job in jobs)
    ids = torch.tensor([[0] * (width - len(job.prompt)) + job.prompt for job in jobs], device="cuda")
    options = {"attention_mask": ids != 0, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}
    model.generate(ids, max_new_tokens=min(2, length), **options)
    torch.cuda.synchronize()
    began = time.perf_counter()
    model.generate(ids, max_new_tokens=length, **options).cpu()
    return time.perf_counter() - began


def random_model(config: dict[str, Any]) -> Any:
    # With cuDNN's attention, generate would build a new plan for every length.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with torch.device("cuda"):
        settings = transformers.AutoConfig.for_model(**config)
        return transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()


def matmul_rate() -> float:
    size, repeats = 8192, 20
    left, right = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
    (left @ right).sum().item()
    began = time.perf_counter()
    for _ in range(repeats):
        left @ right
    torch.cuda.synchronize()
    return 2 * size**3 * repeats / (time.perf_counter() - began)


def prompt_operations(config: dict[str, Any], tokens: int) -> float:
    """The layers' matrices for every token, and the causal half of attention."""
    queries, kv = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    matrices = config["hidden_size"] * (2 * queries + 2 * kv + 3 * config["intermediate_size"])
    return float(config["num_hidden_layers"] * (2 * matrices * tokens + 2 * queries * tokens**2))


def _tokens(jobs: list[Job]) -> int:
    return sum(job.length for job in jobs)


def main() -> None:
    with serving_shape(LLAMA_8B) as url:
        streams, prompts = served_seconds(url, ONE_STREAM, 3), served_seconds(url, LONG_PROMPT, 7)
    with serving_shape(QWEN3_06B) as url:
        crowds = served_seconds(url, CROWD, 3)
    rate, model, some = matmul_rate(), random_model(LLAMA_8B), crowds[0][0][:GENERATE_BATCH]
    their_stream, their_prompt = (generate_seconds(model, runs[0][0]) for runs in (streams, prompts))
    del model
    their_crowd = generate_seconds(random_model(QWEN3_06B), some)

    def speed(runs: list[tuple[list[Job], float]]) -> str:
        return f"{median(_tokens(jobs) / seconds for jobs, seconds in runs):,.0f} tokens/s"

    def share(seconds: float) -> str:
        return f"{1000 * seconds:.0f} ms, {prompt_operations(LLAMA_8B, 4096) / seconds / rate:.0%} of the matmul rate"

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16 matmul at {rate / 1e12:.0f} TFLOP/s\n")
    print("| load | tokenbus | transformers |\n|---|---|---|")
    print(f"| Llama-3.1-8B's shape, one stream | {speed(streams)} | {speed([(streams[0][0], their_stream)])} |")
    print(f"| the same, a 4,096-token prompt | {share(median(each for _, each in prompts))} | {share(their_prompt)} |")
    print(f"| Qwen3-0.6B's shape, 256 requests | {speed(crowds)} | {speed([(some, their_crowd)])} |")


if __name__ == "__main__":
    main()
