"""Renders made-up chats, to learn what a template does with them. Each text in them is unlike any of a template's."""

import json
from datetime import datetime
from typing import Any

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.text.tool_formats.interface import Call
from tokenbus_tokenizer.chat.renderer import Renderer

QUESTION = "Probe question."
ANSWER = "Probe answer."
RULE = "Probe rule."
THOUGHT = "Probe thought."
DESCRIPTION = "Probe description."
PARAMETER_TYPES = {"city": ["string"], "seats": ["integer"]}
CALLS = [
    Call("probe_tool", {"city": "Probe city one", "seats": 2}, id="probe0001"),
    Call("probe_tool", {"city": "Probe city two", "seats": 3}, id="probe0002"),
]
RESULTS = ["Probe result one.", "Probe result two."]
TOOL: Json = {
    "type": "function",
    "function": {
        "name": "probe_tool",
        "description": DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {name: {"type": types[0], "description": name} for name, types in PARAMETER_TYPES.items()},
            "required": ["city"],
        },
    },
}
_FIXED_TIME = datetime(2025, 1, 1)


def message(role: str, content: Any, **fields: Any) -> Json:
    return {"role": role, "content": content, **fields}


USER = message("user", QUESTION)
ASSISTANT = message("assistant", ANSWER)
SYSTEM = message("system", RULE)


class Probe:
    def __init__(self, renderer: Renderer) -> None:
        self.tokenizer = renderer.tokenizer
        self.arguments_as_text = False  # how `tool_turn` gives a call's arguments to the template
        self._renderer = renderer

    def render(self, messages: list[Json], tools: list[Json] | None = None, **kwargs: Any) -> str:
        """Nothing if the template refuses the chat."""
        try:
            return self._renderer.render(messages, tools or [], _FIXED_TIME, kwargs)
        except RequestError:
            return ""

    def shows(self, messages: list[Json], *texts: str, tools: list[Json] | None = None) -> bool:
        """Whether the prompt for the chat has the texts, in that order."""
        prompt = self.render(messages, [TOOL] if tools is None else tools)
        position = 0
        for text in texts:
            position = prompt.find(text, position)
            if position < 0:
                return False
        return bool(prompt)

    def tool_turn(self, calls: list[Call] = CALLS[:1], content: str | None = "", **fields: Any) -> list[Json]:
        """An assistant's message with the calls, and a result for each."""
        tool_calls = []
        results = []
        for call, result in zip(calls, RESULTS, strict=False):
            arguments = json.dumps(call.arguments) if self.arguments_as_text else call.arguments
            function = {"name": call.name, "arguments": arguments}
            tool_calls.append({"id": call.id, "type": "function", "function": function})
            results.append(message("tool", result, tool_call_id=call.id, name=call.name))
        return [message("assistant", content, tool_calls=tool_calls, **fields), *results]
