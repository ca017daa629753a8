"""What sampling and a JSON schema cost against greedy, on the `crowd` load.

python -m benchmarks.sampling [MODEL]
"""

import random
import sys
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.server import MODEL, Server, serving
from benchmarks.table import print_header, print_row
from tokenbus_cli.bench.load import LOADS
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording

NUM_ROUNDS = 11
PROPERTIES = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PERSON = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES), "additionalProperties": False}
VARIANTS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p 0.9 at temperature 0.8": {"temperature": 0.8, "top_p": 0.9},
    "a JSON schema": {"structured_outputs": {"json": {"type": "array", "items": PERSON, "minItems": 30}}},
}


def tokens_per_second(server: Server, fields: dict[str, Any], seed: int, token_offset: int) -> float:
    """A seed gives the same lengths at each `token_offset`, and other tokens, so no run finds its prompts cached."""
    lowest, highest = LOADS["crowd"].token_ids
    load = replace(LOADS["crowd"], token_ids=(lowest + token_offset, highest + token_offset))
    wording = Wording(allow_eos="structured_outputs" in fields, fields=fields)
    return run_load(server.http_url, load, random.Random(seed), wording).tokens_per_second


def main(model: str = MODEL) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in VARIANTS}
    # The first round is a warm-up, and the KV cache is small enough for it to touch every page.
    with serving(model, "--kv-cache-tokens 8192") as server:
        for seed in range(1 + NUM_ROUNDS):
            for index, (name, fields) in enumerate(VARIANTS.items()):
                speeds[name].append(tokens_per_second(server, fields, seed, token_offset=index))
    print_header("way", "tokens/s", "cost")
    for name, variant_speeds in speeds.items():
        ratios = [speed / greedy for speed, greedy in zip(variant_speeds, speeds["greedy"], strict=True)]
        print_row(name, f"{median(variant_speeds[1:]):.0f}", f"{1 - median(ratios[1:]):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
