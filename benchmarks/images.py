"""The first token about one picture, beside transformers in fp32, and how long a picture holds another stream up.

python -m benchmarks.images [FLAGS]
"""

import base64
import io
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from statistics import median

import httpx
import numpy as np
import torch
import transformers
from PIL import Image

from benchmarks.server import Server, serving
from benchmarks.table import print_header, print_row

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What is in this picture?"
PICTURE_SIZE = (1024, 768)
NUM_ROUNDS = 3
MAX_STREAM_TOKENS = 4000

rng = np.random.default_rng(0)


def new_picture() -> bytes:
    """No cache has seen it."""
    file = io.BytesIO()
    Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(PICTURE_SIZE).save(file, "JPEG")
    return file.getvalue()


def seconds_of(ask: Callable[[bytes], object], picture: bytes) -> float:
    start_time = time.perf_counter()
    ask(picture)
    return time.perf_counter() - start_time


def ask_server(http: httpx.Client, picture: bytes) -> None:
    url = f"data:image/jpeg;base64,{base64.b64encode(picture).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": QUESTION}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1}
    http.post("/v1/chat/completions", json=body).raise_for_status()


def load_transformers() -> Callable[[bytes], object]:
    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    content = [{"type": "image"}, {"type": "text", "text": QUESTION}]
    prompt = processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def ask(picture: bytes) -> object:
        inputs = processor(text=prompt, images=[Image.open(io.BytesIO(picture))], return_tensors="pt")
        return model.generate(**inputs, max_new_tokens=1, do_sample=False)

    return ask


def longest_gap(server: Server) -> float:
    """Between two tokens of a stream, while a picture is encoded and its prompt is computed."""
    body = {"prompt": "Once", "max_tokens": MAX_STREAM_TOKENS, "ignore_eos": True, "stream": True}
    with server.http_client() as http, ThreadPoolExecutor() as pool:
        with http.stream("POST", "/v1/completions", json=body) as stream:
            lines = stream.iter_lines()
            next(lines)
            answer = pool.submit(ask_server, http, new_picture())
            times = [time.perf_counter()]
            while not answer.done():
                next(lines)
                times.append(time.perf_counter())
        answer.result()
    return max(later - earlier for earlier, later in pairwise(times))


def main() -> None:
    ask_transformers = load_transformers()
    with serving(MODEL, " ".join(["--speculate 0", *sys.argv[1:]])) as server, server.http_client() as http:
        ours = []
        theirs = []
        for _ in range(NUM_ROUNDS):
            picture = new_picture()
            ours.append(seconds_of(lambda picture: ask_server(http, picture), picture))
            theirs.append(seconds_of(ask_transformers, picture))
        print_header("first token", "transformers in fp32", "ratio", "longest gap of another stream")
        ratio = median(ours) / median(theirs)
        print_row(f"{median(ours):.1f} s", f"{median(theirs):.1f} s", f"{ratio:.2f}", f"{longest_gap(server):.2f} s")


if __name__ == "__main__":
    main()
