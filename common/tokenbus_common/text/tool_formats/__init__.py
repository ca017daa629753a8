"""The formats in which models write tool calls, for the tokenizer's grammars and the detokenizer's parser."""

from tokenbus_common.protocol.records import DeclaredCalls, ParserConfig
from tokenbus_common.text.tool_formats.declared import DeclaredReader
from tokenbus_common.text.tool_formats.gemma4 import Gemma4
from tokenbus_common.text.tool_formats.harmony import Harmony
from tokenbus_common.text.tool_formats.headed_json import HeadedJson
from tokenbus_common.text.tool_formats.interface import CallReader, ToolFormat
from tokenbus_common.text.tool_formats.json_calls import Granite3, JsonList, Llama3, TaggedJson
from tokenbus_common.text.tool_formats.mistral import MistralList, MistralNamed
from tokenbus_common.text.tool_formats.pythonic import Pythonic
from tokenbus_common.text.tool_formats.xml_calls import XmlCalls


def _glm(newline: str) -> XmlCalls:
    return XmlCalls(
        opener="<tool_call>",
        closer="</tool_call>",
        key_opener="<arg_key>",
        key_closer="</arg_key>",
        value_opener="<arg_value>",
        value_closer="</arg_value>",
        newline=newline,
        hint=f"</arg_key>{newline}<arg_value>",
    )


# The keys are the values of --tool-call-format. Where several formats suit a template, the first is taken.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "hermes": TaggedJson(opener="<tool_call>", closer="</tool_call>", hint="<tool_call>"),
    "qwen3_xml": XmlCalls(
        opener="<tool_call>",
        closer="</tool_call>",
        before_name="<function=",
        after_name=">",
        after_arguments="</function>",
        key_opener="<parameter=",
        key_closer=">",
        value_closer="</parameter>",
        newline="\n",
        padding="\n",
        hint="<tool_call>\n<function=",
    ),
    "glm45": _glm(newline="\n"),
    "glm47": _glm(newline=""),
    "gemma4": Gemma4(),
    "lfm2": Pythonic(opener="<|tool_call_start|>", closer="<|tool_call_end|>", hint="<|tool_call_start|>"),
    "mistral": MistralList(hint="[TOOL_CALLS]"),
    "mistral_call_id": MistralNamed(has_call_id=True),
    "mistral_args": MistralNamed(has_call_id=False),
    "deepseek_v3": HeadedJson(
        opener="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
        after_name="\n```json\n",
        after_arguments="\n```<｜tool▁call▁end｜>",
        separator="\n",
        closer="<｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": HeadedJson(
        opener="<｜tool▁calls▁begin｜>",
        before_name="<｜tool▁call▁begin｜>",
        after_name="<｜tool▁sep｜>",
        after_arguments="<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
    ),
    "kimi_k2": HeadedJson(
        opener="<|tool_calls_section_begin|>",
        before_name="<|tool_call_begin|>functions.",
        is_numbered=True,
        after_name="<|tool_call_argument_begin|>",
        after_arguments="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
    ),
    "granite3": Granite3(hint="<|tool_call|>"),
    "phi4_mini": JsonList(opener="<|tool_call|>", closer="<|/tool_call|>", hint="<|/tool_call|>"),
    "harmony": Harmony(),
    "llama3": Llama3(hint='"parameters": dictionary'),
    "pythonic": Pythonic(opener="[", is_bare=True, hint="[func_name1("),
}


def call_reader(config: ParserConfig) -> CallReader | None:
    if isinstance(config.tool_format, DeclaredCalls):
        return DeclaredReader(config.tool_format)
    return TOOL_FORMATS[config.tool_format] if config.tool_format else None
