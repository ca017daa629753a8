"""What each quantization costs in perplexity: python -m benchmarks.quality [MODEL]

The text is the start of three chapters of Python's language reference, which comes with Python.
"""

import math
import sys
from pydoc_data.topics import topics
from statistics import mean

import httpx

from benchmarks.server import MODEL, serving

CHAPTERS, TOKENS = ["execmodel", "objects", "compound"], 1000
VARIANTS = ["", "--quantize int8", "--quantize int4", "--kv-cache-dtype int8", "--kv-cache-dtype fp8"]


def logprobs(model: str, flags: str) -> list[float]:
    scores = []
    with serving(model, flags) as (url, _), httpx.Client(base_url=url, timeout=600, trust_env=False) as http:
        for chapter in CHAPTERS:
            prompt = http.post("/tokenize", json={"prompt": topics[chapter]}).json()["tokens"][:TOKENS]
            reply = http.post("/v1/completions", json={"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 0})
            scores += reply.raise_for_status().json()["choices"][0]["logprobs"]["token_logprobs"][1:]
    return scores


def main(model: str = MODEL) -> None:
    print("| flags | perplexity, as a ratio | mean change of a log-probability |\n|---|---|---|")
    plain = logprobs(model, VARIANTS[0])
    for flags in VARIANTS[1:]:
        changes = [before - after for before, after in zip(plain, logprobs(model, flags), strict=True)]
        print(f"| `{flags}` | {math.exp(mean(changes)):.3f} | {mean(map(abs, changes)):.3f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
