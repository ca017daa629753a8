"""Long lists are refused by their length, before any entry is validated."""

import pytest

from tests.gateway.http.serving import in_event_loop, serve

INVALID = 0.5  # no field takes this entry, so an error about a length shows that the count came first
MESSAGE_OF_MANY_PARTS = {"role": "user", "content": [INVALID] * 20_000}
MESSAGE_OF_MANY_CALLS = {"role": "assistant", "tool_calls": [INVALID] * 20_000}
NAMESPACE = {"type": "namespace", "name": "n", "tools": [INVALID] * 600}
ADDED_TOOLS = {"type": "additional_tools", "tools": [NAMESPACE]}
LARGE_TOOLS = [{"function": {"name": INVALID, "parameters": {"enum": [1] * 3000}}}] * 100


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/completions", {"prompt": [[INVALID]] * 129}, "prompt: it has 129 entries; the limit is 128"),
        ("/v1/embeddings", {"input": [[INVALID]] * 2049}, "input: it has 2049 entries; the limit is 2048"),
        ("/v1/chat/completions", {"messages": [INVALID] * 16385}, "the limit is 16384"),
        ("/v1/chat/completions", {"messages": [MESSAGE_OF_MANY_PARTS, MESSAGE_OF_MANY_CALLS]}, "40000 parts"),
        ("/tokenize", {"messages": [MESSAGE_OF_MANY_PARTS] * 2}, "40000 parts"),
        ("/v1/responses", {"input": [MESSAGE_OF_MANY_PARTS] * 2}, "40000 parts"),
        ("/v1/responses", {"input": [{"type": "function_call_output", "output": [INVALID] * 40_000}]}, "40000 parts"),
        ("/v1/responses", {"input": [{"type": [1] * 1000}]}, "input.0: its type must be"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}], "tools": LARGE_TOOLS}, "262144 values"),
        ("/v1/responses", {"input": "a", "tools": LARGE_TOOLS}, "262144 values"),
        ("/v1/chat/completions", {"messages": [{"role": "user"}], "tools": [INVALID] * 1025}, "the limit is 1024"),
        ("/v1/responses", {"input": "a", "tools": [NAMESPACE] * 2}, "1202 tools and namespaces; the limit is 1024"),
        ("/v1/responses", {"input": [ADDED_TOOLS] * 2}, "1202 tools and namespaces; the limit is 1024"),
        ("/v1/responses", {"input": [{"type": "reasoning", "summary": [INVALID] * 40_000}]}, "40000 parts"),
        ("/generate", {"inputs": "a", "parameters": {"stop": [INVALID] * 65}}, "the limit is 64"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": "[" * (2 << 20)}}, "2097152 characters"),
        ("/v1/completions", {"prompt": "a", "structured_outputs": {"json": {"enum": [1] * 200_000}}}, "131072 values"),
    ],
)
@in_event_loop
async def test_entries_are_counted_first(path, body, cause):
    async with serve() as frontend:
        response = await frontend.http.post(path, json=body)
        assert response.status_code in (400, 422)
        assert cause in response.text
