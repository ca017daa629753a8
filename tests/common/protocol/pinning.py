"""The stored bytes of every message that a gateway or an operator sends or receives, in a file for each protocol.

`python -m tests.common.protocol.pinning` writes the file of today's protocol. It refuses if that would hide a change
that the file's present pins do not allow.
"""

import json
import sys
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgpack
from pydantic import BaseModel

from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import PROTOCOL
from tokenbus_common.protocol.request import InferenceRequest

PINS_FOLDER = Path(__file__).with_name("pins")
FIRST_PINNED_PROTOCOL = 5
# These pass only between members of one version. Any other message is pinned, a new one too.
UNPINNED_TYPES = {
    "extend_timeout",
    "register_rank",
    "init_process_group",
    "submit",
    "step",
    "step_result",
    "load_adapter",
    "adapter_loaded",
    "image_encoded",
    "start_output",
    "tokens",
    "abort_output",
}
SCALARS = {int: 3, float: 2.5, bool: True, str: "text", bytes: b"\xff", Any: "any", NoneType: None}
VALID_VALUES = {"watermark_gamma": 0.25, "otlp_endpoint": "http://collector:4318"}

TOOL = {"type": "function", "function": {"name": "add"}}
IMAGE = {"type": "image_url", "image_url": {"url": "sha256:ab"}}
CHAT = {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."}], "name": "rules"},
        {
            "role": "assistant",
            "reasoning_content": "a",
            "reasoning": "b",
            "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": "{}"}}],
        },
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ],
    "tools": [{"function": {"name": "add", "description": "Adds.", "parameters": {"type": "object"}, "strict": True}}],
    "tool_choice": TOOL,
    "parallel_tool_calls": False,
    "reasoning_effort": "low",
    "continue_final_message": True,
    "add_generation_prompt": False,
    "chat_template_kwargs": {"enable_thinking": False},
    "response_format": {"json_schema": {"type": "object"}, "strict": True},
}
SAMPLING = {
    "max_tokens": 9,
    "min_tokens": 1,
    "temperature": 0,
    "top_k": 5,
    "top_p": 0.5,
    "min_p": 0.25,
    "seed": 2**63,
    "repetition_penalty": 1.5,
    "presence_penalty": 1,
    "frequency_penalty": -1,
    "logit_bias": {7: -100},
    "bad_words": ["no"],
    "stop": ["."],
    "stop_token_ids": [2],
    "ignore_eos": True,
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "truncate_prompt_tokens": -1,
    "logprobs": 0,
    "echo": True,
    "watermark": True,
    "cache_salt": "salt",
    "priority": -1,
    "deadline": 30,
    "structured_outputs": {"regex": "a+"},
}
ALLOWED_TOOLS = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [TOOL]}}
REQUESTS = {
    "plain": {"prompt": "Hello"},
    "continued": {
        "model": "poet",
        "adapter_digest": "a",
        "model_digest": "m",
        "prompt_time": "2026-01-01T00:00:00+00:00",
        "prompt": [1, 2],
        "add_special_tokens": False,
        "sampling": SAMPLING,
        "output": [3],
        "choices": 2,
    },
    "chat": {"chat": CHAT},
    "allowed tools": {"chat": {**CHAT, "tool_choice": ALLOWED_TOOLS, "response_format": {"json_object": True}}},
    "image": {"chat": {"messages": [{"role": "user", "content": [IMAGE]}]}},
    "choice": {"prompt": "a", "sampling": {"structured_outputs": {"choice": ["b"]}}},
    "grammar": {"prompt": "a", "sampling": {"structured_outputs": {"grammar": 'root ::= "b"'}}},
    "embed": {"task": "embed", "prompt": "a", "dimensions": 8, "prompt_name": "query"},
    "rerank": {"task": "rerank", "prompt": "a", "query": "b", "max_document_tokens": 8},
    "tokenize": {"task": "tokenize", "prompt": "a"},
    "detokenize": {"task": "detokenize", "prompt": [1]},
}


def unpack(packed):
    return msgpack.unpackb(packed, strict_map_key=False)


def example(annotation):
    """A value of this type in which every field, list and map is filled."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is InferenceRequest:
        return REQUESTS["plain"]
    if origin in (Annotated, Union, UnionType):
        return example(arguments[0])
    if origin is Literal:
        return arguments[0]
    if origin is list:
        return [example(arguments[0])]
    if origin is tuple:
        return [example(argument) for argument in arguments if argument is not ...]
    if origin is dict:
        return {example(arguments[0]): example(arguments[1])}
    if annotation in SCALARS:
        return SCALARS[annotation]
    fields = annotation.model_fields
    return {name: VALID_VALUES.get(name) or example(field.annotation) for name, field in fields.items()}


def walk_fields(annotation, path):
    """Each field within a type, at any depth, with its path."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield f"{path}.{name}", field
            yield from walk_fields(field.annotation, f"{path}.{name}")
    for argument in get_args(annotation):
        yield from walk_fields(argument, path)


def literals(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [value for argument in get_args(annotation) for value in literals(argument)]


def todays_pins():
    messages = {}
    choices = {}
    for message_class in get_args(Message):
        name = message_class.model_fields["type"].default
        if name in UNPINNED_TYPES:
            continue
        fields = example(message_class)
        if name == "encode":
            for title, request in REQUESTS.items():
                messages[f"encode: {title}"] = message_class.model_validate({**fields, "request": request})
        else:
            messages[name] = message_class.model_validate(fields)
        for path, field in walk_fields(message_class, name):
            if len(values := literals(field.annotation)) > 1:
                choices[path] = " ".join(sorted(set(values)))
    defaults = {}
    for path, field in walk_fields(InferenceRequest, "request"):
        if not field.is_required() and not isinstance(field.default, BaseModel):
            defaults[path] = json.dumps(field.default)
    return {
        "messages": {name: encode(message).hex() for name, message in messages.items()},
        "defaults": defaults,  # which an Encode leaves out, so both ends must fill in the same
        "choices": choices,  # of the fields that take one of a few words
    }


def _differences(path, pinned, today):
    """A message may gain a field, which an older version ignores. A request may not: there it is refused."""
    if isinstance(pinned, dict) and isinstance(today, dict):
        for name in pinned:
            if name in today:
                yield from _differences(f"{path}.{name}", pinned[name], today[name])
            else:
                yield f"{path}.{name} is no longer read or sent"
        if "request" in path.split("."):
            yield from (f"{path}.{name} is sent, though no client used it" for name in today.keys() - pinned.keys())
    elif isinstance(pinned, list) and isinstance(today, list) and len(pinned) == len(today):
        for pinned_entry, todays_entry in zip(pinned, today, strict=True):
            yield from _differences(path, pinned_entry, todays_entry)
    elif (type(pinned), pinned) != (type(today), today):
        yield f"{path} was {pinned!r}, and is {today!r}"


def incompatibilities(pins):
    """Where today's code cannot read what the pinned version sends, or sends what that version cannot read."""
    problems = []
    today = todays_pins()
    for name, stored in pins["messages"].items():
        packed = bytes.fromhex(stored)
        try:
            problems += _differences(name, unpack(packed), unpack(encode(decode(packed))))
        except ValueError as error:
            problems.append(f"{name} cannot be read: {error}")
    problems += _differences("the default of", pins["defaults"], today["defaults"])
    for path, words in pins["choices"].items():
        if lost := set(words.split()) - set(today["choices"].get(path, "").split()):
            problems.append(f"{path} no longer takes {sorted(lost)}")
    return problems


def pins_file(protocol):
    return PINS_FOLDER / f"protocol_{protocol}.json"


def read_pins(protocol):
    return json.loads(pins_file(protocol).read_text())


def main():
    pins = todays_pins()
    if pins_file(PROTOCOL).exists():
        old_pins = read_pins(PROTOCOL)
        if problems := incompatibilities(old_pins):
            sys.exit("\n".join(problems))
        # The order of a request's fields differs from run to run, so a message that is the same keeps its bytes.
        for name, stored in old_pins["messages"].items():
            if name in pins["messages"] and _unpack_hex(stored) == _unpack_hex(pins["messages"][name]):
                pins["messages"][name] = stored
    pins_file(PROTOCOL).write_text(json.dumps(pins, indent=1) + "\n")


def _unpack_hex(text):
    return unpack(bytes.fromhex(text))


if __name__ == "__main__":
    main()
