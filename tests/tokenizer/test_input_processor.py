import json
import shutil

import pytest
import transformers
from tokenizers import processors

from tests.model_info import save_adapter
from tests.servers import REAL_MODEL
from tests.tokenizer.driver import MESSAGES, ProcessorDriver
from tokenbus_common.errors import RequestError


@pytest.fixture(scope="module")
def driver():
    return ProcessorDriver.for_model(REAL_MODEL, max_total_tokens=100, max_input_tokens=60)


def refusal(driver, **request):
    with pytest.raises(RequestError) as caught:
        driver.process(**request)
    return caught.value


@pytest.mark.parametrize("content", ["Hello", [{"type": "text", "text": "Hello"}]])
def test_a_chat_gets_the_token_ids_that_transformers_gives(driver, content):
    reference = transformers.AutoTokenizer.from_pretrained(driver.files.folder)
    expected = reference.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    submit = driver.process(chat={"messages": [{"role": "user", "content": content}]})
    assert submit.prompt_token_ids == expected


def test_the_bos_token_is_never_doubled(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<300>")
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<300> $A", None, [("<300>", 300)])
    tokenizer.chat_template = "{{ bos_token }}{{ messages[0].content }}"
    tokenizer.save_pretrained(folder)
    driver = ProcessorDriver.for_model(folder)

    expected = [300, *tokenizer.encode("Hello", add_special_tokens=False)]
    assert driver.process(prompt="Hello").prompt_token_ids == expected
    assert driver.process(prompt="<300>Hello").prompt_token_ids == expected
    assert driver.process(chat={"messages": MESSAGES}).prompt_token_ids == expected


def test_the_eos_tokens_stop_a_reply_unless_they_are_ignored(driver):
    assert driver.process(prompt="a", sampling={"stop_token_ids": [9]}).stop_token_ids == [2, 9]
    assert driver.process(prompt="a", sampling={"stop_token_ids": [9], "ignore_eos": True}).stop_token_ids == [9]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"prompt": ""}, "empty"),
        ({"prompt": [1] * 61}, "prompt is too long: 61 tokens > 60 maximum in a context of 100"),
        ({"prompt": "a" * 30000}, "prompt is too long: 30000 characters"),
        ({"prompt": [1] * 50, "sampling": {"max_tokens": 99, "min_tokens": 51}}, "only 50 tokens"),
        ({"prompt": [1], "sampling": {"max_tokens": 5, "min_tokens": 6}}, "min_tokens"),
        ({"prompt": [1], "output": [1, 1], "sampling": {"max_tokens": 2}}, "already complete"),
        ({"prompt": [49152]}, "prompt: there is no token 49152"),
        ({"prompt": [1], "output": [49152]}, "output: there is no token"),
        ({"prompt": [1], "sampling": {"logit_bias": {49152: 1}}}, "logit_bias"),
        ({"prompt": [1], "sampling": {"stop_token_ids": [49152]}}, "stop_token_ids"),
        ({"chat": {"messages": MESSAGES, "chat_template_kwargs": {"chat_template": "x"}}}, "cannot set chat_template"),
        ({"chat": {"messages": MESSAGES, "tool_choice": "required"}}, "not among the tools"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"regex": "a"}, "min_tokens": 3}}, "min_tokens"),
        ({"prompt": "a", "sampling": {"bad_words": ["a", "1" * 33]}}, "bad_words.1: it has 33 tokens"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"grammar": "root ::= word"}}}, "'word' not found"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"grammar": "root ::= " + "(" * 5000}}}, "not valid GBNF"),
        ({"prompt": "a", "sampling": {"structured_outputs": {"grammar": ""}}}, "not valid GBNF"),
        (
            {"chat": {"messages": MESSAGES, "response_format": {"grammar": 'root ::= "a"'}}},
            "goes in structured_outputs",
        ),
        ({"prompt": "a", "task": "embed"}, "not embeddings"),
    ],
)
def test_a_bad_request_is_refused_with_its_cause(driver, fields, cause):
    error = refusal(driver, **fields)
    assert error.code == "invalid_request"
    assert cause in str(error)


@pytest.mark.parametrize(("max_tokens", "num_kept"), [(None, 60), (1, 60), (45, 55), (32000, 50)])
def test_truncating_to_fit_leaves_room_for_the_reply(driver, max_tokens, num_kept):
    prompt = list(range(200))
    sampling = {"truncate_prompt_tokens": -1, "max_tokens": max_tokens}
    assert driver.process(prompt=prompt, sampling=sampling).prompt_token_ids == prompt[-num_kept:]
    assert driver.process(prompt=prompt[:9], sampling=sampling).prompt_token_ids == prompt[:9]


@pytest.mark.parametrize("num_tokens", [0, -2])
def test_no_other_truncation_below_one_is_valid(driver, num_tokens):
    with pytest.raises(ValueError, match="at least 1, or -1"):
        driver.process(prompt="a", sampling={"truncate_prompt_tokens": num_tokens})


def test_an_adapter_is_passed_on_unless_it_has_changed(tiny_model, tmp_path):
    driver = ProcessorDriver.for_model(tiny_model, lora_adapters=f"a={save_adapter(tmp_path)}")
    (adapter,) = driver.model_info.adapters
    assert driver.process(prompt="x").adapter is None
    assert driver.process(prompt="x", adapter=adapter, adapter_digest=adapter.digest).adapter == adapter
    assert refusal(driver, prompt="x", adapter=adapter, output=[1], adapter_digest="another").code == "unavailable"


def test_a_reply_that_another_model_began_is_refused(driver):
    assert driver.process(prompt="x", output=[1], model_digest=driver.model_info.digest).output_token_ids == [1]
    assert refusal(driver, prompt="x", output=[1], model_digest="another").code == "unavailable"


def test_ignore_eos_is_accepted_with_a_grammar_and_has_no_effect(driver):
    sampling = {"structured_outputs": {"json_object": True}, "ignore_eos": True}
    assert driver.process(prompt="a", sampling=sampling).stop_token_ids == [2]


def test_an_embedding_models_default_or_named_prompt_goes_ahead_of_a_text(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "modules.json").write_text("[]")
    config = {"prompts": {"q": "Q: ", "topic": "Topic: "}, "default_prompt_name": "q"}
    (folder / "config_sentence_transformers.json").write_text(json.dumps(config))
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token="<300>", eos_token="<301>")
    special_tokens = [("<300>", 300), ("<301>", 301)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<300> $A <301>", None, special_tokens)
    tokenizer.save_pretrained(folder)
    driver = ProcessorDriver.for_model(folder)

    for name, instruction in [(None, "Q: "), ("topic", "Topic: "), ("document", "")]:
        submit = driver.process(task="embed", prompt="cats", prompt_name=name)
        assert driver.prompt_text(submit) == f"<300>{instruction}cats<301>"
        leading_token_ids = submit.prompt_token_ids[: submit.num_instruction_tokens]
        assert tokenizer.decode(leading_token_ids) == (instruction and f"<300>{instruction}")

    submit = driver.process(task="embed", prompt=[5, 6])
    assert (submit.prompt_token_ids, submit.num_instruction_tokens) == ([5, 6], 0)
    assert "not of token ids" in str(refusal(driver, task="embed", prompt=[5, 6], prompt_name="q"))
    assert "document, q, query, topic" in str(refusal(driver, task="embed", prompt="cats", prompt_name="other"))
