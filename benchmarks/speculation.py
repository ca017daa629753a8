"""What speculation gains and costs for one stream: python -m benchmarks.speculation [MODEL [FLAGS]]

Two servers, one of which drafts, take turns on the same requests. Prompts are cached, so this times the replies.
"""

import sys
import time
from pydoc_data.topics import topics
from statistics import median
from typing import Any

import httpx

from benchmarks.server import MODEL, serving

ROUNDS = 15
TEXT = " ".join(topics["objects"].split()[5:150])
EDITED = TEXT.replace("object", "thing").replace("Object", "Thing")
TASKS: dict[str, dict[str, Any]] = {
    "copying a text, with a word replaced": {
        "prompt": f"{TEXT}\n\nThe same, with 'thing' for 'object':\n\n{EDITED[:160].rpartition(' ')[0]}",
        "temperature": 0,
    },
    "a story, at temperature 1": {"prompt": "Once upon a time, in a village by the sea,", "temperature": 1},
}


def timed(url: str, fields: dict[str, Any], seed: int) -> tuple[float, str]:
    body = {**fields, "seed": seed, "max_tokens": 128, "ignore_eos": True}
    with httpx.Client(timeout=600, trust_env=False) as http:
        began = time.perf_counter()
        reply = http.post(f"{url}/v1/completions", json=body).raise_for_status()
        return time.perf_counter() - began, reply.json()["choices"][0]["text"]


def main(model: str = MODEL, flags: str = "--speculate 4") -> None:
    print("| task | speed, as a ratio |\n|---|---|")
    with serving(model) as (plain, _), serving(model, flags) as (drafting, _):
        for name, fields in TASKS.items():
            ratios = []
            for seed in range(1 + ROUNDS):
                (slow, expected), (fast, text) = (timed(url, fields, seed) for url in (plain, drafting))
                if text != expected:
                    sys.exit(f"the texts differ:\n{expected!r}\n{text!r}")
                ratios.append(slow / fast)
            print(f"| {name} | {median(ratios[1:]):.2f} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
