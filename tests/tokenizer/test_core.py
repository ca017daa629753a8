import shutil

import pytest
import transformers
from tokenizers import processors

from tests.cards import save_adapter
from tests.servers import REAL_MODEL, until
from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_common.settings import ModelSettings, ModelSource, SharedSettings
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_tokenizer.core import Tokenizer

CHAT = [{"role": "user", "content": "Hello"}]


def welcomed(model, source=None, **settings):
    card = ModelFiles(str(model), None).model_info("model", ModelSettings(**settings))
    core = Tokenizer(ModelSource(model=source))
    core.receive("", Welcome(model=card, settings=SharedSettings()), 0)
    return core


def mail(core, messages=None, **ask):
    ask = {"chat": {"messages": messages}, **ask} if messages else ask
    route = Route(request_id="", attempt=0, gateway="gateway", detokenizer="")
    return core.receive("gateway", Encode(route=route, request=InferenceRequest(**ask), recovery_timeout=1), 0)


def answer(core, **ask):
    return (mail(core, **ask) or until(lambda: core.tick(0)))[0][1]


@pytest.fixture(scope="module")
def core():
    return welcomed(REAL_MODEL, max_total_tokens=100, max_input_tokens=60)


def test_a_chat_is_what_transformers_makes_of_it(core):
    theirs = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert answer(core, messages=CHAT).prompt_token_ids == expected
    assert (
        answer(core, messages=[{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]).prompt_token_ids
        == expected
    )


def test_the_start_token_is_never_doubled(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<300>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<300> $A", None, [("<300>", 300)])
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    core = welcomed(folder)
    prompts = [
        answer(core, **ask).prompt_token_ids
        for ask in ({"prompt": "Hello"}, {"prompt": "<300>Hello"}, {"messages": CHAT})
    ]
    assert prompts == [[300, *tokenizer.encode("Hello", add_special_tokens=False)]] * 3


def test_the_models_end_tokens_stop_a_reply_unless_ignored(core):
    assert answer(core, prompt="a", sampling={"stop_token_ids": [9]}).stop_token_ids == [2, 9]
    assert answer(core, prompt="a", sampling={"stop_token_ids": [9], "ignore_eos": True}).stop_token_ids == [9]


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [1] * 61}, "the limit is 60"),
        ({"prompt": "a" * 30000}, "30000 characters"),
        ({"prompt": [1] * 50, "sampling": {"max_tokens": 51}}, "leaves 50"),
        ({"prompt": [1], "sampling": {"max_tokens": 5, "min_tokens": 6}}, "min_tokens"),
        ({"prompt": [1], "output": [1, 1], "sampling": {"max_tokens": 2}}, "already complete"),
        ({"prompt": [49152]}, "prompt: there is no token 49152"),
        ({"prompt": [1], "output": [49152]}, "output: there is no token"),
        ({"prompt": [1], "sampling": {"logit_bias": {49152: 1}}}, "logit_bias"),
        ({"prompt": [1], "sampling": {"stop_token_ids": [49152]}}, "stop_token_ids"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(core, ask, cause):
    failed = answer(core, **ask)
    assert (failed.code, cause in failed.message) == ("invalid_request", True)


def test_a_large_prompt_is_answered_later_and_a_small_one_at_once():
    core = welcomed(REAL_MODEL)
    assert mail(core, prompt="word " * 20000) == []
    assert answer(core, prompt="word").type == "submit"
    assert "20001 tokens" in until(lambda: core.tick(0))[0][1].message


def test_another_model_is_refused(tiny_model):
    with pytest.raises(FatalError, match=r"refused: the config or tokenizer .* differs"):
        welcomed(REAL_MODEL, source=str(tiny_model))


TOOLS = [{"function": {"name": "add", "parameters": {"properties": {"a": {"type": "integer"}}}}}]
HISTORY = [
    *CHAT,
    {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "add", "arguments": '{"a": 1}'}}]},
    {"role": "tool", "tool_call_id": "1", "content": "2"},
]


def templated(tiny_model, tmp_path, template):
    (tmp_path / "template").write_text(template)
    core = welcomed(tiny_model, chat_template=tmp_path / "template")

    def ask(**chat):
        submit = answer(core, chat={"messages": CHAT, **chat})
        return answer(core, task="detokenize", prompt=submit.prompt_token_ids).text, submit

    return ask


def test_a_template_that_knows_tools_gets_them_and_decides_the_format(tiny_model, tmp_path):
    template = "[TOOL_CALLS]{{ tools[0].function.name if tools }} {% for each in messages[1:2] %}"
    ask = templated(tiny_model, tmp_path, template + "{{ each.tool_calls[0].function.arguments.a }}{% endfor %}")
    text, submit = ask(messages=HISTORY, tools=TOOLS)
    assert (text, submit.parser_config.tool_format, submit.grammar) == ("[TOOL_CALLS]add 1", "mistral", None)
    text, submit = ask(tools=TOOLS, tool_choice="none")
    assert (text, submit.parser_config.tool_names) == ("[TOOL_CALLS] ", [])


def test_for_any_other_template_tools_become_text(tiny_model, tmp_path):
    ask = templated(tiny_model, tmp_path, "{% for each in messages %}[{{ each.role }}]{{ each.content }}{% endfor %}")
    text, _ = ask(messages=HISTORY, tools=TOOLS)
    assert text.startswith('[user]You can call these tools:\n{"name": "add"')
    assert '[assistant]<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n</tool_call>[user]<tool_response>' in text


def test_template_arguments_reach_the_template_and_the_prompt_may_begin_the_reasoning(tiny_model, tmp_path):
    ask = templated(tiny_model, tmp_path, "{{ '<think>\n' if eager else 'a' }}{# </think> #}")
    assert [ask(chat_template_kwargs={"eager": eager})[1].parser_config.reasoning for eager in (1, 0)] == [
        "begun",
        "possible",
    ]


@pytest.mark.parametrize(
    ("ask", "cause"),
    [
        ({"chat": {"messages": CHAT, "chat_template_kwargs": {"chat_template": "x"}}}, "cannot set chat_template"),
        ({"chat": {"messages": CHAT, "tool_choice": "required"}}, "not among the tools"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"regex": "("}}}, "cannot be used"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"json": {"type": "nonsense"}}}}, "nonsense"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"regex": "a"}, "min_tokens": 3}}, "min_tokens"),
        ({"prompt": "a", "task": "embed"}, "not embeddings"),
    ],
)
def test_a_feature_that_cannot_work_is_refused(core, ask, cause):
    assert cause in answer(core, **ask).message


def test_a_grammar_that_is_slow_to_compile_is_refused(core, monkeypatch):
    monkeypatch.setattr("tokenbus_tokenizer.grammars.MAX_SECONDS", -1)
    assert "to compile" in answer(core, prompt="a", sampling={"structured_outputs": {"json_object": True}}).message


def test_an_adapter_goes_on_by_its_index_unless_it_has_changed(tiny_model, tmp_path):
    core = welcomed(tiny_model, lora_adapters=f"a={save_adapter(tmp_path)},b={tmp_path}")
    assert [answer(core, prompt="x", model=name).adapter_index for name in (None, "model", "a", "b")] == [
        None,
        None,
        0,
        1,
    ]
    assert answer(core, prompt="x", model="c").code == "unknown_model"
    assert answer(core, prompt="x", model="a", output=[1], adapter_digest="another").code == "unavailable"


def test_a_finished_grammar_allows_the_tokenizers_end_token_too(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<300>").save_pretrained(folder)
    submit = answer(welcomed(folder), prompt="a", sampling={"structured_outputs": {"choice": ["b"]}})
    files = ModelFiles(str(folder), None)
    matcher = GrammarCompiler(files, files.model_info("model", ModelSettings())).new_matcher(submit.grammar)
    matcher.consume_tokens(matcher.compute_ff_tokens())
    allowed = [token for token, bias in enumerate(matcher.compute_logit_bias()) if bias]
    assert allowed == submit.stop_token_ids == [300, 332]
