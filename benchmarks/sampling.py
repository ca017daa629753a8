"""What sampling and a JSON schema cost against greedy, on the `crowd` load: python -m benchmarks.sampling [MODEL]"""

import random
import sys
from dataclasses import replace
from statistics import median
from typing import Any

from benchmarks.server import MODEL, serving
from tokenbus_cli.bench.load import LOADS
from tokenbus_cli.bench.run import run_load
from tokenbus_cli.bench.wording import Wording

ROUNDS = 11
FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "tags": {"type": "array", "items": {"type": "string"}},
}
PERSON = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}
WAYS: dict[str, dict[str, Any]] = {
    "greedy": {},
    "top-p 0.9 at temperature 0.8": {"temperature": 0.8, "top_p": 0.9},
    "a JSON schema": {"structured_outputs": {"json": {"type": "array", "items": PERSON, "minItems": 30}}},
}


def main(model: str = MODEL) -> None:
    speeds: dict[str, list[float]] = {name: [] for name in WAYS}
    with serving(model, "--kv-cache-tokens 8192") as (url, _):  # so that the first round touches all of its pages
        for seed in range(1 + ROUNDS):
            for turn, (name, fields) in enumerate(WAYS.items()):
                # The same lengths, and tokens of its own, so that no way finds its prompts cached.
                load = replace(LOADS["crowd"], token_ids=(1000 + turn, 29999 + turn))
                wording = Wording(allow_eos="structured_outputs" in fields, fields=fields)
                speeds[name].append(run_load(url, load, random.Random(seed), wording).tokens_per_second)
    print("| way | tokens/s | cost |\n|---|---|---|")
    for name, own in speeds.items():
        ratios = [speed / greedy for speed, greedy in zip(own, speeds["greedy"], strict=True)]
        print(f"| {name} | {median(own[1:]):.0f} | {1 - median(ratios[1:]):.1%} |")


if __name__ == "__main__":
    main(*sys.argv[1:])
