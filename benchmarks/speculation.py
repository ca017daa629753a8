"""What speculative decoding gains and costs for one stream.

Two servers, one of which drafts, take turns on the same requests. Prompts are cached, so this times the replies.

python -m benchmarks.speculation [MODEL [FLAGS]]
"""

import sys
import time
from pydoc_data.topics import topics
from statistics import median
from typing import Any, NamedTuple

from benchmarks.server import MODEL, Server, serving
from benchmarks.table import print_header, print_row

NUM_ROUNDS = 15
TEXT = " ".join(topics["objects"].split()[5:150])
EDITED = TEXT.replace("object", "thing").replace("Object", "Thing")
EDITED_START = EDITED[:160].rpartition(" ")[0]  # Whole words, from which the model goes on copying.
TASKS: dict[str, dict[str, Any]] = {
    "copying a text, with a word replaced": {
        "prompt": f"{TEXT}\n\nThe same, with 'thing' for 'object':\n\n{EDITED_START}",
        "temperature": 0,
    },
    "a story, at temperature 1": {"prompt": "Once upon a time, in a village by the sea,", "temperature": 1},
}


class TimedReply(NamedTuple):
    text: str
    seconds: float


def complete(server: Server, fields: dict[str, Any], seed: int) -> TimedReply:
    body = {**fields, "seed": seed, "max_tokens": 128, "ignore_eos": True}
    with server.http_client() as http:
        start_time = time.perf_counter()
        response = http.post("/v1/completions", json=body).raise_for_status()
        seconds = time.perf_counter() - start_time
    return TimedReply(response.json()["choices"][0]["text"], seconds)


def main(model: str = MODEL, flags: str = "") -> None:
    print_header("task", "speed, as a ratio")
    with serving(model, "--speculate 0") as plain_server, serving(model, flags) as speculating_server:
        for name, fields in TASKS.items():
            speedups = []
            for seed in range(1 + NUM_ROUNDS):  # The first round is a warm-up.
                plain = complete(plain_server, fields, seed)
                speculated = complete(speculating_server, fields, seed)
                if speculated.text != plain.text:
                    sys.exit(f"the texts differ:\n{plain.text!r}\n{speculated.text!r}")
                speedups.append(plain.seconds / speculated.seconds)
            print_row(name, f"{median(speedups[1:]):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
