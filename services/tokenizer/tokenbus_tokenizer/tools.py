"""A chat's tools: which ones `tool_choice` allows or requires, and their text for a template with no tool support."""

import json
from typing import Any

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import Chat, NamedTool, Tool
from tokenbus_common.text.tool_formats.interface import ToolFormat


def enabled_tools(chat: Chat) -> list[Tool]:
    """The tools that the prompt describes."""
    return [] if chat.tool_choice == "none" else chat.tools


def required_tools(chat: Chat) -> list[Tool]:
    """The tools of which the reply must call one. Empty if the reply need not call any."""
    if chat.tool_choice in ("auto", "none"):
        return []
    tools = chat.tools
    if isinstance(chat.tool_choice, NamedTool):
        tools = [tool for tool in tools if tool.function.name == chat.tool_choice.function.name]
    if not tools:
        raise RequestError("tool_choice asks for a tool that is not among the tools")
    return tools


def allows_parallel_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)


def write_tools_as_text(messages: list[dict[str, Any]], tools: list[dict[str, Any]], tool_format: ToolFormat) -> None:
    """Edits the messages so that the tools, the calls and their results are all plain content."""
    for message in messages:
        functions = [call["function"] for call in message.pop("tool_calls", [])]
        if functions:
            calls = [(function["name"], json.dumps(function["arguments"])) for function in functions]
            message["content"] += tool_format.write_calls(calls)
        if message["role"] == "tool":
            message["role"] = "user"
            message["content"] = f"<tool_response>\n{message['content']}\n</tool_response>"
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = tool_format.write_calls([("the tool's name", "{its arguments}")])
        instructions = f"You can call these tools:\n{listing}\n\nTo call one, reply with:\n{example}\n\n"
        # The instructions join the first message, because some templates refuse a system message.
        messages[0]["content"] = instructions + messages[0]["content"]
