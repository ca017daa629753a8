"""Rewrites a chat's messages into a form that the template renders with no loss.

A template that can render the chat gets it as it is. Each rewrite depends only on the messages before it and on the
results of its calls, so that a chat's next turn has the same prompt up to the new messages.
"""

import itertools
import json
from collections.abc import Iterator

from pydantic_core import from_json

from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import ChatMessage
from tokenbus_common.text.parsing.calls import CALL_ID_LENGTH, call_id
from tokenbus_common.text.reasoning import HARMONY_REASONING
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import Call
from tokenbus_tokenizer.chat.channels import split_channels
from tokenbus_tokenizer.chat.thinking import with_thinking_block
from tokenbus_tokenizer.chat.traits import TemplateTraits

# Mistral's templates want an assistant's turn between a tool's result and the user's next message.
FILLER_ANSWER = "OK."
RESULT_OPENER = "<tool_response>"
RESULT_CLOSER = "</tool_response>"


def adapt_history(chat_messages: list[ChatMessage], traits: TemplateTraits) -> list[Json]:
    if traits.thinking.markers == HARMONY_REASONING:
        chat_messages = list(map(split_channels, chat_messages))
    messages = _adapt_system_messages(list(map(_to_template_message, chat_messages)), traits)
    messages = _join_split_calls(messages)
    _order_results(messages)
    if traits.calls.is_rendered and not traits.shows_parallel_calls:
        messages = _one_call_at_a_time(messages)
    _adapt_results(messages, traits)
    if not traits.calls.is_rendered:
        _write_calls_as_text(messages, traits)
    if traits.needs_user and not any(map(_is_users_query, messages)):
        index = 1 if messages[0]["role"] == "system" else 0
        messages.insert(index, {"role": "user", "content": ""})
    if traits.needs_alternation:
        messages = _alternate(messages)
    _move_system_to_user(messages, traits)
    for message in messages:
        _adapt_fields(message, traits)
    return messages


def _to_template_message(message: ChatMessage) -> Json:
    """Templates expect the content as one string, a call's arguments as an object, and no `developer` role."""
    fields: Json = {"role": "system" if message.role == "developer" else message.role, "content": message.text}
    if message.name is not None:
        fields["name"] = message.name
    if message.tool_call_id is not None:
        fields["tool_call_id"] = message.tool_call_id
    reasoning = message.reasoning_content or message.reasoning
    if reasoning:
        fields["reasoning_content"] = reasoning
    for call in message.tool_calls:
        function = {"name": call.function.name, "arguments": _parse_arguments(call.function.arguments)}
        fields.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return fields


def _parse_arguments(text: str) -> Json:
    """Arguments that were cut off keep what they have. Anything else that is no object counts as none."""
    try:
        arguments = from_json(text, allow_partial="trailing-strings")
    except ValueError:
        return {}
    return arguments if isinstance(arguments, dict) else {}


def _join(*texts: str) -> str:
    return "\n\n".join(filter(None, texts))


def _is_users_query(message: Json) -> bool:
    """Qwen's templates take a user's message for a result if it is written as one."""
    text = message["content"].strip()
    return message["role"] == "user" and not (text.startswith(RESULT_OPENER) and text.endswith(RESULT_CLOSER))


def _adapt_system_messages(messages: list[Json], traits: TemplateTraits) -> list[Json]:
    """The leading ones become one. A later one stays in its place, as the user's."""
    if traits.shows_several_systems:
        return messages
    leading = list(itertools.takewhile(lambda message: message["role"] == "system", messages))
    rest = messages[len(leading) :]
    for message in rest:
        if message["role"] == "system":
            message["role"] = "user"
    if not leading:
        return rest
    return [{**leading[0], "content": _join(*(message["content"] for message in leading))}, *rest]


def _move_system_to_user(messages: list[Json], traits: TemplateTraits) -> None:
    users = [message for message in messages if message["role"] == "user"]
    is_shown = traits.shows_system_after_assistant or (traits.shows_system and messages[-1]["role"] == "user")
    if messages[0]["role"] != "system" or not users or is_shown:
        return
    # A template that shows the system message only at times puts it into the user's last message.
    user = users[-1] if traits.shows_system else users[0]
    user["content"] = _join(messages.pop(0)["content"], user["content"])


def _join_split_calls(messages: list[Json]) -> list[Json]:
    """Some clients send each parallel call as a message. Templates match results only to the message before them."""
    runs: list[list[Json]] = []
    for message in messages:
        if runs and "tool_calls" in message and "tool_calls" in runs[-1][-1]:
            runs[-1].append(message)
        else:
            runs.append([message])
    return list(map(_merge, runs))


def _order_results(messages: list[Json]) -> None:
    """Most templates write no ids, so only its place tells the model which call a result answers."""
    for index, message in enumerate(messages):
        if "tool_calls" not in message:
            continue
        end = index + 1
        while end < len(messages) and messages[end]["role"] == "tool":
            end += 1
        results = messages[index + 1 : end]
        places = {call["id"]: place for place, call in enumerate(message["tool_calls"])}
        are_ids_distinct = len(places) == len(message["tool_calls"])
        if are_ids_distinct and all(result.get("tool_call_id") in places for result in results):
            messages[index + 1 : end] = sorted(results, key=lambda result: places[result["tool_call_id"]])


def _one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each call gets a message of its own, which its result follows."""
    rewritten = []
    index = 0
    while index < len(messages):
        message = messages[index]
        index += 1
        calls = message.get("tool_calls", [])
        if len(calls) < 2:
            rewritten.append(message)
            continue
        results: dict[str | None, list[Json]] = {}  # by call id
        while index < len(messages) and messages[index]["role"] == "tool":
            results.setdefault(messages[index].get("tool_call_id"), []).append(messages[index])
            index += 1
        for call in calls:
            rewritten.append({**message, "tool_calls": [call]})
            message = {"role": "assistant", "content": ""}
            if results.get(call["id"]):
                rewritten.append(results[call["id"]].pop(0))
        rewritten += itertools.chain.from_iterable(results.values())
    return rewritten


def _adapt_results(messages: list[Json], traits: TemplateTraits) -> None:
    """A result that the template would not show becomes a message of the user's."""
    called_tools: dict[str | None, str] = {}  # of the message that the results follow, by call id
    names_in_order: Iterator[str] = iter(())
    for message in messages:
        if message["role"] != "tool":
            called_tools = {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
            names_in_order = itertools.cycle([call["function"]["name"] for call in message.get("tool_calls", [])])
        elif not traits.shows_results or not (called_tools or traits.shows_results_without_call):
            message["role"] = "user"
            message["content"] = f"{RESULT_OPENER}\n{message['content']}\n{RESULT_CLOSER}"
        elif called_tools:  # A result whose id is missing or unknown answers the call in its place.
            message.setdefault("name", called_tools.get(message.get("tool_call_id"), next(names_in_order)))


def _write_calls_as_text(messages: list[Json], traits: TemplateTraits) -> None:
    assert isinstance(traits.calls.format, str)
    for message in messages:
        if calls := message.pop("tool_calls", None):
            written = [Call(**call["function"], id=_short_id(call["id"])) for call in calls]
            message["content"] += TOOL_FORMATS[traits.calls.format].write_calls(written)


def _alternate(messages: list[Json]) -> list[Json]:
    """Calls and results do not count as turns."""
    is_empty = [
        message["role"] == "assistant" and not message["content"] and "tool_calls" not in message
        for message in messages
    ]
    is_empty[-1] = False  # The reply may continue the last message.
    kept = [message for message, empty in zip(messages, is_empty, strict=True) if not empty]
    rewritten: list[Json] = []
    is_users_turn = True
    for role, run in itertools.groupby(kept, key=lambda message: message["role"]):
        if role not in ("user", "assistant"):
            rewritten += run
            continue
        message = _merge(list(run))
        if role == "user" and not is_users_turn:
            rewritten.append({"role": "assistant", "content": FILLER_ANSWER})
        if role == "assistant" and is_users_turn:
            rewritten.append({"role": "user", "content": ""})
        rewritten.append(message)
        is_users_turn = role == "assistant" and "tool_calls" not in message
    return rewritten


def _merge(run: list[Json]) -> Json:
    merged = {key: value for message in run for key, value in message.items()}
    merged["content"] = _join(*(message["content"] for message in run))
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in run for call in message.get("tool_calls", [])]
    return merged


def _adapt_fields(message: Json, traits: TemplateTraits) -> None:
    calls = message.get("tool_calls", [])
    for call in calls:
        if traits.calls.arguments_as_text:
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        if traits.needs_short_call_ids:
            call["id"] = _short_id(call["id"])
    if traits.needs_short_call_ids and message["role"] == "tool":
        message["tool_call_id"] = _short_id(message.get("tool_call_id", ""))

    _adapt_reasoning(message, traits)
    if calls and not message["content"] and traits.needs_null_beside_calls:
        message["content"] = None


def _adapt_reasoning(message: Json, traits: TemplateTraits) -> None:
    history_field = traits.thinking.history_field
    if history_field and "tool_calls" in message and message["content"] and not traits.shows_text_before_calls:
        message["reasoning_content"] = _join(message.get("reasoning_content", ""), message["content"])
        message["content"] = ""
    if "reasoning_content" not in message:
        return
    if history_field:
        message[history_field] = message.pop("reasoning_content")
    elif traits.thinking.takes_thinking_block:
        message["content"] = with_thinking_block(message.pop("reasoning_content"), message["content"])


def _short_id(text: str) -> str:
    is_short = len(text) == CALL_ID_LENGTH and text.isascii() and text.isalnum()
    return text if is_short else call_id(text)
