import pytest

from tests.common.text.grammars import vocabulary
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.records import ParserConfig, Route
from tokenbus_common.protocol.request import SamplingParams
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import TokenBytes

CALL = '<tool_call>\n{"name": "book", "arguments": {"city": "Bergen"}}\n</tool_call>'


@pytest.mark.parametrize(
    ("stop", "finish_reason"), [("</tool_call>", "tool_calls"), ("Bergen", "stop"), ("\n", "stop")]
)
def test_a_call_that_a_stop_string_cuts_off_does_not_count_as_made(stop, finish_reason):
    tokenizer = vocabulary().tokenizer
    start = StartOutput(
        route=Route(request_id="", attempt=0, gateway="gateway", detokenizer=""),
        output_token_ids=[],
        sampling=SamplingParams(stop=[stop]),
        num_cached_tokens=0,
        parser_config=ParserConfig(tool_format="hermes", tools={"book": {}}),
    )
    reply = Reply(TokenBytes(tokenizer), start)
    token_ids = iter(tokenizer.encode(CALL).ids)
    while not reply.end:
        content, _ = reply.add(next(token_ids), None, None)
        assert not content
    assert reply.end.finish_reason == finish_reason
