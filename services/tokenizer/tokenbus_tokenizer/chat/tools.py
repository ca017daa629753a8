"""A chat's tools: which ones the reply may call, and how the prompt shows them."""

import json

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import AllowedTools, Chat, ChatMessage, NamedTool, Tool
from tokenbus_common.text.tool_formats import TOOL_FORMATS
from tokenbus_common.text.tool_formats.interface import Call
from tokenbus_tokenizer.chat.traits import TemplateTraits

_EXAMPLE_CALL = Call("the_tools_name", {"a_parameter": "its value"}, id="a1b2c3d4e")


def shown_tools(chat: Chat) -> list[Tool]:
    return [] if chat.tool_choice == "none" else chat.tools


def callable_tools(chat: Chat) -> list[Tool]:
    """Of several tools with one name, the first."""
    tools = {tool.function.name: tool for tool in reversed(shown_tools(chat))}
    match chat.tool_choice:
        case NamedTool(function=function):
            names = [function.name]
        case AllowedTools(allowed_tools=allowed):
            names = [tool.function.name for tool in allowed.tools]
        case _:
            names = [tool.function.name for tool in shown_tools(chat)]
    if unknown := set(names) - tools.keys():
        raise RequestError(f"tool_choice asks for {min(unknown)}, which is not among the tools")
    if not names and requires_call(chat):
        raise RequestError("tool_choice asks for a tool that is not among the tools")
    return [tools[name] for name in dict.fromkeys(names)]


def requires_call(chat: Chat) -> bool:
    if isinstance(chat.tool_choice, AllowedTools):
        return chat.tool_choice.allowed_tools.mode == "required"
    return chat.tool_choice not in ("auto", "none")


def allows_parallel_calls(chat: Chat) -> bool:
    return chat.parallel_tool_calls and not isinstance(chat.tool_choice, NamedTool)


def with_answer_format(chat: Chat) -> list[ChatMessage]:
    """The chat's messages. If it has tools and a JSON response_format, its system message also states that format.

    A model that is not told means to answer in prose. The grammar forbids that, so it would call a tool again forever.
    """
    answer_format = chat.response_format
    if not shown_tools(chat) or answer_format is None:
        return chat.messages
    if answer_format.json_schema is not None:
        schema = json.dumps(answer_format.json_schema, ensure_ascii=False)
        instruction = f"Give your final answer as JSON that follows this schema:\n{schema}"
    elif answer_format.json_object:
        instruction = "Give your final answer as a JSON object."
    else:
        return chat.messages

    first, *rest = chat.messages
    if first.role not in ("system", "developer"):
        return [ChatMessage(role="system", content=instruction), *chat.messages]
    return [first.model_copy(update={"content": f"{first.text}\n\n{instruction}"}), *rest]


def show_tools(messages: list[Json], tools: list[Tool], traits: TemplateTraits) -> list[Json]:
    """Adds to the messages what the template does not say of the tools. Returns the template's `tools` argument."""
    if not tools:
        return []
    if traits.calls.format is None:
        raise RequestError(
            "tools cannot be used: the chat template writes calls in a format that the server cannot read, "
            f"as in {traits.calls.sample!r}; see --tool-call-format"
        )
    definitions = [tool.model_dump(exclude_none=True) for tool in tools]
    functions = [definition["function"] for definition in definitions]
    if traits.needs_description:
        for function in functions:
            function.setdefault("description", "")

    instructions = ""
    if traits.tools_source is None:
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        instructions = f"You can call these tools:\n{listing}\n\n"
    knows_no_format = traits.tools_source is None or traits.calls.source == "default"
    if knows_no_format and isinstance(traits.calls.format, str):
        example = TOOL_FORMATS[traits.calls.format].write_calls([_EXAMPLE_CALL])
        instructions += f"To call one, reply with:\n{example}\n\n"

    if traits.tools_source == "system_message":
        if messages[0]["role"] != "system":
            messages.insert(0, {"role": "system", "content": ""})
        messages[0]["tools"] = json.dumps(functions, ensure_ascii=False)
    if instructions:
        # The instructions join the first message that has text, because some templates refuse a system message.
        first = next((message for message in messages if isinstance(message["content"], str)), messages[0])
        first["content"] = instructions + (first["content"] if isinstance(first["content"], str) else "")
    return definitions if traits.tools_source == "argument" else []
