"""Small chat templates, each with some habits of a real family of models."""

_TOOLS = "{% if tools %}[tools]{{ tools | tojson }}{% endif %}"
_TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}CALLS{% endfor %}"
_REPLY = "{% if add_generation_prompt %}[assistant]{% endif %}"
_FIRST_SYSTEM_ONLY = (
    """{% for m in messages[1:] if m.role == 'system' %}{{ raise_exception('late system') }}{% endfor %}"""
)


def with_calls(each_call, before="", after="", checks=""):
    """`each_call` sees the call as `c`, and its function as `f`."""
    loop = "{% for c in m.tool_calls %}{% set f = c.function %}" + each_call + "{% endfor %}"
    calls = "{% if m.tool_calls %}" + before + loop + after + "{% endif %}"
    return checks + _TOOLS + _TURNS.replace("CALLS", calls) + _REPLY


def _each_argument(text):
    return "{% for k, v in f.arguments | items %}" + text + "{% endfor %}"


_JSON = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_COMMA = "{{ ',' if not loop.last }}"
_QUOTED = """{{ '<|"|>' + v + '<|"|>' if v is string else v }}"""

BY_FORMAT = {
    "hermes": with_calls(f"<tool_call>\n{_JSON}\n</tool_call>"),
    "qwen3_xml": with_calls(
        "<tool_call>\n<function={{ f.name }}>\n"
        + _each_argument("<parameter={{ k }}>\n{{ v }}\n</parameter>\n")
        + "</function>\n</tool_call>",
        checks=_FIRST_SYSTEM_ONLY,
    ),
    "glm47": with_calls(
        "<tool_call>{{ f.name }}"
        + _each_argument("<arg_key>{{ k }}</arg_key><arg_value>{{ v }}</arg_value>")
        + "</tool_call>"
    ),
    "gemma4": with_calls(
        "<|tool_call>call:{{ f.name }}{{ '{' }}" + _each_argument("{{ k }}:" + _QUOTED + _COMMA) + "}<tool_call|>"
    ),
    "lfm2": with_calls(
        "{{ f.name }}(" + _each_argument("{{ k }}={{ v | tojson }}" + _COMMA) + ")" + _COMMA,
        before="<|tool_call_start|>[",
        after="]<|tool_call_end|>",
    ),
    "llama3": with_calls(
        "{{ raise_exception('one call at a time') if not loop.first }}" + _JSON.replace('"arguments"', '"parameters"')
    ),
    "mistral_call_id": with_calls(
        "{{ raise_exception('an id has 9 characters') if c.id | length != 9 }}"
        "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        checks=_FIRST_SYSTEM_ONLY,
    ),
    "deepseek_v31": with_calls(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}<｜tool▁call▁end｜>",
        before="<｜tool▁calls▁begin｜>",
        after="<｜tool▁calls▁end｜>",
    ),
}
UNKNOWN_FORMAT = with_calls("CALL {{ f.name }} WITH {{ f.arguments.values() | join(' AND ') }}")

NO_TOOLS = _TURNS.replace("CALLS", "") + _REPLY
LISTS_TOOLS = _TOOLS + NO_TOOLS
ALTERNATING = (
    "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}{{ raise_exception('take turns') }}"
    "{% endif %}{% endfor %}" + NO_TOOLS
)
REASONING = (
    "[effort {{ reasoning_effort }}]"
    "{{ raise_exception('no such effort') if reasoning_effort and reasoning_effort not in ['low', 'high'] }}"
    + BY_FORMAT["hermes"].replace(
        "{{ m.content }}",
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}",
    )
    + "{% if add_generation_prompt %}<think>{{ '</think>' if enable_thinking is false }}{% endif %}"
)
NEEDS_QUERY = (
    "{% set queries = namespace(count=0) %}"
    "{% for m in messages if m.role == 'user' and not m.content.startswith('<tool_response>') %}"
    "{% set queries.count = queries.count + 1 %}{% endfor %}"
    "{{ raise_exception('no query') if not queries.count }}" + BY_FORMAT["qwen3_xml"]
)
CHANNELS = (
    _TOOLS + "{% for m in messages %}[{{ m.role }}]"
    "{{ raise_exception('tags') if '<|message|>' in m.content ~ m.thinking }}"
    "{{ raise_exception('text and thinking beside a call') if m.tool_calls and m.content and m.thinking }}"
    "{% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %} to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
    "{{ c.function.arguments | tojson }}<|call|>{% endfor %}{% endfor %}" + _REPLY
)
