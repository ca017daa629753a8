"""What each quantization costs in perplexity, on the start of three chapters of Python's language reference.

python -m benchmarks.quality [MODEL]
"""

import math
import sys
from pydoc_data.topics import topics
from statistics import mean

from benchmarks.server import MODEL, serving
from benchmarks.table import print_header, print_row

CHAPTERS = ["execmodel", "objects", "compound"]
NUM_TOKENS_PER_CHAPTER = 1000
QUANTIZATION_FLAGS = [
    "--dtype auto",
    "--quantize int8",
    "--quantize int4",
    "--kv-cache-dtype int8",
    "--kv-cache-dtype fp8",
]


def prompt_logprobs(model: str, flags: str = "") -> list[float]:
    logprobs = []
    with serving(model, flags) as server, server.http_client() as http:
        for chapter in CHAPTERS:
            token_ids = http.post("/tokenize", json={"prompt": topics[chapter]}).json()["tokens"]
            body = {"prompt": token_ids[:NUM_TOKENS_PER_CHAPTER], "echo": True, "logprobs": 0, "max_tokens": 0}
            (choice,) = http.post("/v1/completions", json=body).raise_for_status().json()["choices"]
            logprobs += choice["logprobs"]["token_logprobs"][1:]  # The first token has none.
    return logprobs


def main(model: str = MODEL) -> None:
    print_header("flags", "perplexity, as a ratio", "mean change of a log-probability")
    baseline = prompt_logprobs(model, "--dtype float32")
    for flags in QUANTIZATION_FLAGS:
        quantized = prompt_logprobs(model, flags)
        losses = [before - after for before, after in zip(baseline, quantized, strict=True)]
        perplexity_ratio = math.exp(mean(losses))
        mean_change = mean(map(abs, losses))
        print_row(f"`{flags}`", f"{perplexity_ratio:.3f}", f"{mean_change:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
