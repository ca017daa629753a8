"""The tools of /v1/responses, and the plain functions as which the model sees them."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from tokenbus_common.errors import RequestError
from tokenbus_common.json_types import Json
from tokenbus_common.protocol.request import MAX_TOOL_VALUES, MAX_TOOLS, Function, ToolMode, ToolName
from tokenbus_common.protocol.validation import Schema, at_most_values, ignore

CUSTOM_PARAMETER = "input"  # A custom tool takes free text, which becomes the only argument of a function.


class FunctionTool(Function):
    type: Literal["function"]

    def to_function(self) -> Json:
        return self.model_dump(exclude={"type"})


class CustomFormat(Schema):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    @model_validator(mode="after")
    def _report_grammar(self) -> Self:
        """The model is shown the grammar. It cannot be enforced on the text, which is written as a quoted argument."""
        if self.type == "grammar" and not ignore("format"):
            raise ValueError("a custom tool's grammar is not enforced")
        return self


class CustomTool(Schema):
    type: Literal["custom"]
    name: ToolName
    description: str | None = None
    format: CustomFormat = CustomFormat()

    def to_function(self) -> Json:
        explanation = "The tool's input, as plain text."
        if self.format.type == "grammar":
            explanation += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        parameters = {
            "type": "object",
            "properties": {CUSTOM_PARAMETER: {"type": "string", "description": explanation}},
            "required": [CUSTOM_PARAMETER],
            "additionalProperties": False,
        }
        return {"name": self.name, "description": self.description, "parameters": parameters}


class NamespaceTool(Schema):
    type: Literal["namespace"]
    name: ToolName
    description: str | None = None
    tools: Annotated[list[Annotated[FunctionTool | CustomTool, Discriminator("type")]], Field(fail_fast=True)]


class Hosted(Schema):
    """A tool that OpenAI runs or defines, such as web_search, or an earlier call to one. It is left out."""

    type: str

    @model_validator(mode="before")
    @classmethod
    def _report_type(cls, fields: Json) -> Json:
        if not ignore(fields["type"]):
            raise ValueError(f"{fields['type'][:64]} is not supported")
        return {"type": fields["type"]}


def _tool_kind(tool: Any) -> str | None:
    tool_type = tool.get("type") if isinstance(tool, dict) else getattr(tool, "type", None)
    if not isinstance(tool_type, str):
        return None
    return tool_type if tool_type in ("function", "custom", "namespace") else "hosted"


def check_num_tools(tools: Any) -> Any:
    """Counts the tools, also those within namespaces, before any is validated."""
    if not isinstance(tools, list):
        return tools
    groups = [tool.get("tools") for tool in tools[:MAX_TOOLS] if isinstance(tool, dict)]
    num_tools = len(tools) + sum(len(group) for group in groups if isinstance(group, list))
    if num_tools > MAX_TOOLS:
        raise ValueError(f"it has {num_tools} tools and namespaces; the limit is {MAX_TOOLS}")
    return tools


AnyTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[NamespaceTool, Tag("namespace")]
    | Annotated[Hosted, Tag("hosted")],
    Discriminator(_tool_kind),
]
Tools = Annotated[
    list[AnyTool], Field(fail_fast=True), at_most_values(MAX_TOOL_VALUES), BeforeValidator(check_num_tools)
]


class NamedChoice(Schema):
    type: Literal["function", "custom"]
    name: ToolName
    namespace: ToolName | None = None


class AllowedEntry(Schema):
    """A tool, a whole namespace, or a hosted tool, which has no name."""

    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None


class AllowedChoice(Schema):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[AllowedEntry], Field(max_length=MAX_TOOLS, fail_fast=True)]


def _choice_kind(choice: Any) -> str:
    if isinstance(choice, str):
        return "mode"
    choice_type = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "allowed" if choice_type == "allowed_tools" else "named"


ToolChoice = Annotated[
    Annotated[ToolMode, Tag("mode")] | Annotated[NamedChoice, Tag("named")] | Annotated[AllowedChoice, Tag("allowed")],
    Discriminator(_choice_kind),
]


def function_name(namespace: str | None, name: str) -> str:
    """The name that the model sees. Models know this form from MCP, and a namespace may already end with the "__"."""
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name


@dataclass(frozen=True)
class ToolIdentity:
    """A tool as the client knows it."""

    namespace: str | None
    name: str
    is_custom: bool


class ToolSet:
    """The functions of one request. `identities` leads from the name in a model's call back to the client's tool."""

    def __init__(self, tools: list[AnyTool]) -> None:
        self.identities: dict[str, ToolIdentity] = {}
        self.functions: list[Json] = []
        for tool in tools:
            if isinstance(tool, NamespaceTool):
                for index, member in enumerate(tool.tools):
                    # A namespace's description may be long, so the prompt has it only once.
                    self._add(member, tool.name, tool.description if index == 0 else None)
            elif not isinstance(tool, Hosted):
                self._add(tool, None, None)

    def chat_tool_choice(self, choice: ToolChoice) -> str | Json:
        match choice:
            case NamedChoice():
                return {"function": {"name": function_name(choice.namespace, choice.name)}}
            case AllowedChoice():
                tools = [{"function": {"name": name}} for name in self._allowed_names(choice.tools)]
                return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
        return choice

    def _allowed_names(self, entries: list[AllowedEntry]) -> list[str]:
        namespaces = {entry.name for entry in entries if entry.type == "namespace" and entry.name}
        names = [name for name, identity in self.identities.items() if identity.namespace in namespaces]
        for entry in entries:
            if entry.type in ("function", "custom") and entry.name:
                names.append(function_name(entry.namespace, entry.name))
        return list(dict.fromkeys(names))

    def _add(self, tool: FunctionTool | CustomTool, namespace: str | None, namespace_description: str | None) -> None:
        name = function_name(namespace, tool.name)
        identity = ToolIdentity(namespace, tool.name, is_custom=isinstance(tool, CustomTool))
        if self.identities.setdefault(name, identity) != identity:
            raise RequestError(f"tools: two different tools have the name {name}")
        function = tool.to_function() | {"name": name}
        if namespace_description:
            about_namespace = f"About all {function_name(namespace, '*')} tools: {namespace_description}"
            function["description"] = "\n\n".join(filter(None, (tool.description, about_namespace)))
        self.functions.append(function)
