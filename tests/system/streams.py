"""Streams of the tiny model that are long enough to be disturbed."""

import threading

from tests.servers import at_once

NUM_STREAMS = 3
FIELDS = {"max_tokens": 800, "ignore_eos": True, "top_p": 0.95, "repetition_penalty": 1.1, "stop": ["<256><256><256>"]}


def texts(gateway, fault=lambda: None, **fields):
    """The text of each stream. `fault` is called once all streams have their first token."""
    all_begun = threading.Barrier(NUM_STREAMS, action=fault, timeout=120)

    def stream(seed):
        events = gateway.events("Hello", seed=seed, **{**FIELDS, **fields})
        choices = next(events)["choices"]
        all_begun.wait()
        choices += [event["choices"][0] for event in events]
        assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]
        return "".join(choice["text"] for choice in choices)

    return at_once(stream, range(NUM_STREAMS))
