"""What a chat template can render, as found by rendering through it."""

import json
from dataclasses import dataclass, replace
from typing import Literal

from tokenbus_common.json_types import Json
from tokenbus_tokenizer.chat.call_format import CallFormat, find_call_format
from tokenbus_tokenizer.chat.probe import (
    ANSWER,
    ASSISTANT,
    CALLS,
    DESCRIPTION,
    QUESTION,
    RESULTS,
    RULE,
    SYSTEM,
    THOUGHT,
    TOOL,
    USER,
    Probe,
    message,
)
from tokenbus_tokenizer.chat.thinking import Thinking


@dataclass(frozen=True)
class TemplateTraits:
    calls: CallFormat
    thinking: Thinking

    # Where the template takes the tools from: its `tools` argument, or a JSON text in the system message.
    tools_source: Literal["argument", "system_message"] | None
    needs_description: bool  # of every tool
    shows_results: bool
    shows_results_without_call: bool
    shows_parallel_calls: bool
    shows_text_before_calls: bool
    needs_null_beside_calls: bool  # as the content of a message that has only calls
    needs_short_call_ids: bool

    shows_system: bool
    shows_system_after_assistant: bool  # Mistral Nemo shows it only if the last message is the user's.
    shows_several_systems: bool  # and each in its place
    needs_user: bool
    needs_alternation: bool  # of user and assistant, with no empty turn

    @classmethod
    def find(cls, probe: Probe, format_flag: str | None) -> "TemplateTraits":
        calls = find_call_format(probe, format_flag)
        probe.arguments_as_text = calls.arguments_as_text
        thinking = Thinking.find(probe)
        tools_source = _find_tools_source(probe)
        first_city, second_city = (call.arguments["city"] for call in CALLS)
        turn = probe.tool_turn()
        with_long_id = probe.tool_turn([replace(CALLS[0], id="call_with_a_long_id")])
        reasoning: Json = {thinking.history_field: THOUGHT} if thinking.history_field else {}
        with_text = probe.tool_turn(content=ANSWER, **reasoning)
        with_both_calls = [USER, *probe.tool_turn(CALLS)]
        undescribed = {"type": "function", "function": {"name": "probe_tool", "parameters": {"type": "object"}}}
        several_systems = [SYSTEM, message("system", "Probe 2."), USER, ASSISTANT, message("system", "Probe 3."), USER]
        # Many templates print any role that they are given, though their models have never seen a `tool`.
        knows_tools = calls.is_rendered or tools_source is not None
        return cls(
            calls=calls,
            thinking=thinking,
            tools_source=tools_source,
            needs_description=not probe.shows([USER], tools=[undescribed]),
            shows_results=knows_tools and probe.shows([USER, *turn], RESULTS[0]),
            shows_results_without_call=probe.shows([USER, turn[1]], RESULTS[0]),
            shows_parallel_calls=probe.shows(with_both_calls, first_city, second_city, *RESULTS),
            shows_text_before_calls=probe.shows([USER, *with_text], ANSWER, first_city),
            needs_null_beside_calls=_needs_null_beside_calls(probe),
            needs_short_call_ids=calls.is_rendered and not probe.shows([USER, *with_long_id]),
            shows_system=probe.shows([SYSTEM, USER], RULE, tools=[]),
            shows_system_after_assistant=probe.shows([SYSTEM, USER, ASSISTANT], RULE, tools=[]),
            shows_several_systems=probe.shows(several_systems, RULE, "Probe 2.", ANSWER, "Probe 3.", tools=[]),
            needs_user=_needs_user(probe, takes_tools_argument=tools_source == "argument"),
            needs_alternation=not probe.shows([USER, message("user", "Probe 2.")], QUESTION, "Probe 2.", tools=[]),
        )


def _needs_null_beside_calls(probe: Probe) -> bool:
    """Whether the template writes something for an empty content that it leaves out for a null one."""
    with_null = probe.render([USER, *probe.tool_turn(content=None)], [TOOL])
    with_empty_text = probe.render([USER, *probe.tool_turn(content="")], [TOOL])
    return CALLS[0].arguments["city"] in with_null and len(with_null) < len(with_empty_text)


def _needs_user(probe: Probe, takes_tools_argument: bool) -> bool:
    """Whether a chat with no message of the user's loses its system message or its tools."""
    if not probe.shows([SYSTEM], RULE, tools=[]):
        return True
    return takes_tools_argument and not probe.shows([SYSTEM], DESCRIPTION)


def _find_tools_source(probe: Probe) -> Literal["argument", "system_message"] | None:
    if probe.shows([USER], DESCRIPTION):
        return "argument"
    system = message("system", "", tools=json.dumps([TOOL["function"]]))
    return "system_message" if probe.shows([system, USER], DESCRIPTION, tools=[]) else None
