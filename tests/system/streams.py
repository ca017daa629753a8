"""Streams that are long enough to be disturbed, on the tiny model."""

import threading

from tests.servers import at_once

FIELDS = {"max_tokens": 800, "ignore_eos": True, "top_p": 0.95, "repetition_penalty": 1.1, "stop": ["<256><256><256>"]}


def texts(gateway, fault=lambda: None, count=3, **fields):
    """The fault comes when all streams have begun."""
    begun = threading.Barrier(count, action=fault, timeout=120)

    def stream(seed):
        events = gateway.events("Hello", seed=seed, **{**FIELDS, **fields})
        choices = next(events)["choices"]
        begun.wait()
        choices += [event["choices"][0] for event in events]
        assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["length"]
        return "".join(choice["text"] for choice in choices)

    return at_once(stream, range(count))
