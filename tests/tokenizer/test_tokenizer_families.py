"""The tokenizer and the detokenizer against transformers, with a small tokenizer in the style of each model family."""

import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.model_info import MODEL_INFO
from tests.tokenizer.driver import ProcessorDriver, follow_grammar
from tokenbus_common.errors import RequestError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import TokenBytes

TEXTS = ["Hello world", " Hello  world ", "the café 🦀\n\n  日本 is 12.", "<|user|>Hello<|user|> the world</s>"]
CHAT = {"messages": [{"role": "user", "content": "Hello world"}]}
TEMPLATE = "{{ bos_token }}{% for message in messages %}<|user|>\n{{ message.content }} [/INST]{% endfor %}"
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]

REPLACE_SPACES = normalizers.Replace(" ", "▁")
PREPEND_SPACE = normalizers.Sequence([normalizers.Prepend("▁"), REPLACE_SPACES])
METASPACE = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
SPLIT_WORDS = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}|\s+"), "isolated")
QWEN_SPLIT = pre_tokenizers.Sequence([SPLIT_WORDS, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
BYTE_FALLBACK = [decoders.ByteFallback(), decoders.Fuse()]
PLAIN_DECODER = decoders.Sequence([decoders.Replace("▁", " "), *BYTE_FALLBACK])
STRIP_DECODER = decoders.Sequence([decoders.Replace("▁", " "), *BYTE_FALLBACK, decoders.Strip(" ", 1)])
METASPACE_DECODER = decoders.Sequence([decoders.Metaspace(prepend_scheme="first"), *BYTE_FALLBACK])


@dataclass(frozen=True)
class TokenizerFamily:
    model_type: str
    tokenizer_class: str
    normalizer: Any
    pre_tokenizer: Any
    decoder: Any

    @property
    def is_byte_level(self):
        return isinstance(self.decoder, decoders.ByteLevel)


FAMILIES = {
    "mistral": TokenizerFamily("mistral", "LlamaTokenizer", None, METASPACE, STRIP_DECODER),
    "older mistral": TokenizerFamily("mistral", "LlamaTokenizer", PREPEND_SPACE, None, STRIP_DECODER),
    "metaspace": TokenizerFamily("llama", "PreTrainedTokenizerFast", None, METASPACE, METASPACE_DECODER),
    "phi3": TokenizerFamily("phi3", "LlamaTokenizer", PREPEND_SPACE, None, STRIP_DECODER),
    "gemma3": TokenizerFamily("gemma3_text", "GemmaTokenizer", REPLACE_SPACES, None, PLAIN_DECODER),
    "qwen": TokenizerFamily("qwen2", "Qwen2Tokenizer", normalizers.NFC(), QWEN_SPLIT, decoders.ByteLevel()),
    "gpt2": TokenizerFamily("gpt2", "GPT2Tokenizer", None, BYTE_LEVEL, decoders.ByteLevel()),
}


def train_bpe(is_byte_level):
    tokenizer = Tokenizer(models.BPE())
    if is_byte_level:
        tokenizer.pre_tokenizer = BYTE_LEVEL
        options = {"special_tokens": SPECIAL_TOKENS, "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
        options = {"special_tokens": SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)]}
    trainer = trainers.BpeTrainer(show_progress=False, **options)
    tokenizer.train_from_iterator(["Hello world, the Hello is here"], trainer)
    trained = json.loads(tokenizer.to_str())["model"]
    return models.BPE(trained["vocab"], list(map(tuple, trained["merges"])), byte_fallback=not is_byte_level)


def save_tokenizer(folder, family, template=TEMPLATE):
    tokenizer = Tokenizer(train_bpe(family.is_byte_level))
    tokenizer.normalizer = family.normalizer
    tokenizer.pre_tokenizer = family.pre_tokenizer
    tokenizer.decoder = family.decoder
    user_token = AddedToken("<|user|>", rstrip=family.model_type == "phi3", normalized=False)
    tokenizer.add_special_tokens([*SPECIAL_TOKENS, user_token])
    tokenizer.add_special_tokens(["<tool_call>"])
    tokenizer.add_tokens(["<think>", "</tool_call>", AddedToken("[x]", lstrip=True, normalized=False), "é!"])
    if not family.is_byte_level:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))

    tokenizer_config = {
        "unk_token": "<unk>",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "tokenizer_class": family.tokenizer_class,
        "chat_template": template,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    (folder / "config.json").write_text(json.dumps({"model_type": family.model_type}))
    return ModelFiles(str(folder), None)


class Pipeline(ProcessorDriver):
    """The tokenizer and the detokenizer, with transformers' tokenizer as the `reference`."""

    def __init__(self, files):
        fields = {"vocab_size": 512, "eos_token_ids": [2], "max_input_tokens": 999, "max_total_tokens": 1000}
        super().__init__(files, MODEL_INFO.model_copy(update=fields))
        self.reference = transformers.AutoTokenizer.from_pretrained(files.folder)
        self.compiler = GrammarCompiler(files, self.model_info)
        self._token_bytes = TokenBytes(read_tokenizer(files))

    def echo(self, submit):
        _, extras = self._start_reply(submit, []).add(0, None, None)
        return extras.echo

    def detokenize(self, submit, token_ids, num_delivered=0):
        """The text of each token that an earlier attempt has not delivered."""
        reply = self._start_reply(submit, token_ids[:num_delivered])
        return [reply.add(token_id, None, None)[0] for token_id in token_ids[num_delivered:]]

    def _start_reply(self, submit, delivered_token_ids):
        start = StartOutput(
            route=submit.route,
            output_token_ids=delivered_token_ids,
            num_cached_tokens=0,
            sampling=submit.sampling,
            parser_config=submit.parser_config,
            echo_token_ids=submit.prompt_token_ids,
        )
        return Reply(self._token_bytes, start)


@pytest.fixture(scope="module", params=FAMILIES)
def pipeline(request, tmp_path_factory):
    return Pipeline(save_tokenizer(tmp_path_factory.mktemp("family"), FAMILIES[request.param]))


def test_a_chat_is_encoded_as_in_transformers(pipeline):
    expected = pipeline.reference.apply_chat_template(CHAT["messages"], add_generation_prompt=True)["input_ids"]
    assert pipeline.process(chat=CHAT).prompt_token_ids == expected


def test_a_prompt_is_encoded_echoed_and_decoded_as_in_transformers(pipeline):
    for text, add_special_tokens in itertools.product(TEXTS, (True, False)):
        submit = pipeline.process(prompt=text, add_special_tokens=add_special_tokens)
        assert submit.prompt_token_ids == pipeline.reference.encode(text, add_special_tokens=add_special_tokens)
        decoded = pipeline.reference.decode(submit.prompt_token_ids)
        assert pipeline.echo(submit) == decoded
        assert pipeline.prompt_text(submit) == decoded


def test_a_chat_reply_is_decoded_as_a_new_text_wherever_it_is_resumed(pipeline):
    submit = pipeline.process(chat=CHAT)
    for token_ids in map(pipeline.reference.encode, TEXTS):
        texts = pipeline.detokenize(submit, token_ids)
        assert "".join(texts) == pipeline.reference.decode(token_ids, skip_special_tokens=True)
        for num_delivered in range(len(token_ids)):
            assert pipeline.detokenize(submit, token_ids, num_delivered) == texts[num_delivered:]


def test_a_completion_continues_its_prompt(pipeline):
    submit = pipeline.process(prompt="the")
    for token_ids in map(pipeline.reference.encode, TEXTS):
        expected = pipeline.reference.decode(submit.prompt_token_ids + token_ids, skip_special_tokens=True)
        assert "the" + "".join(pipeline.detokenize(submit, token_ids)) == expected


@pytest.mark.parametrize(
    "text", [" Hello 🦀", "a<think>b", "<|user|> </s>", "a [x] café!", "cafe\u0301 a", "a▁b"], ids=ascii
)
def test_a_reply_decodes_to_the_text_that_its_grammar_demands(pipeline, text):
    for structured_outputs, expected in [
        ({"choice": [text]}, text),
        ({"regex": re.sub(r"[][|]", r"\\\g<0>", text)}, text),
        ({"json": {"const": text}}, f'"{text}"'),
    ]:
        submit = pipeline.process(chat=CHAT, sampling={"structured_outputs": structured_outputs})
        token_ids = follow_grammar(pipeline.compiler.new_matcher(submit.grammar))
        assert "".join(pipeline.detokenize(submit, token_ids)) == expected


def test_a_required_call_has_its_markers_as_single_tokens(pipeline):
    parameters = {"properties": {"a": {"const": "</tool_call>"}}, "required": ["a"], "additionalProperties": False}
    tools = [{"function": {"name": "add", "parameters": parameters}}]
    submit = pipeline.process(chat={**CHAT, "tools": tools, "tool_choice": "required"})
    opening, *middle, closing = follow_grammar(pipeline.compiler.new_matcher(submit.grammar))
    assert [opening, closing] == pipeline.reference.convert_tokens_to_ids(["<tool_call>", "</tool_call>"])
    assert json.loads(pipeline.reference.decode(middle)) == {"name": "add", "arguments": {"a": "</tool_call>"}}


def test_a_byte_level_tokenizer_that_names_the_llama_class_keeps_its_spaces(tmp_path):
    """DeepSeek-R1-Distill-Llama is such a model. The reference is its tokenizer.json, and not transformers."""
    family = TokenizerFamily("llama", "LlamaTokenizerFast", None, QWEN_SPLIT, decoders.ByteLevel())
    pipeline = Pipeline(save_tokenizer(tmp_path, family))
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    for text in TEXTS:
        submit = pipeline.process(prompt=text)
        assert submit.prompt_token_ids == reference.encode(text).ids
        assert pipeline.prompt_text(submit) == text
        assert pipeline.echo(submit) == text


def test_a_chat_needs_a_template(tmp_path):
    pipeline = Pipeline(save_tokenizer(tmp_path, FAMILIES["gpt2"], template=None))
    with pytest.raises(RequestError, match="template") as caught:
        pipeline.process(chat=CHAT)
    assert caught.value.code == "invalid_request"


@pytest.mark.parametrize("text", ["world", "Hello world", "Hello\nworld"])
def test_a_bad_word_is_banned_as_it_is_encoded_within_a_text(pipeline, text):
    token_ids = pipeline.reference.encode(text, add_special_tokens=False)
    runs = pipeline.process(prompt="a", sampling={"bad_words": ["world"]}).bad_word_token_ids
    assert any(token_ids[-len(run) :] == run for run in runs)
    assert {pipeline.reference.decode(run).strip() for run in runs} == {"world"}
