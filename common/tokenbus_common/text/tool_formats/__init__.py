"""The formats in which models write tool calls, for the tokenizer's grammars and the detokenizer's parser."""

from tokenbus_common.text.tool_formats.hermes import HERMES
from tokenbus_common.text.tool_formats.llama3 import LLAMA3
from tokenbus_common.text.tool_formats.mistral import MISTRAL

TOOL_FORMATS = {"hermes": HERMES, "mistral": MISTRAL, "llama3": LLAMA3}
