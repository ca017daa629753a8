"""The tokenizer and the detokenizer against transformers, on small tokenizers of the families' kinds."""

import json

import pytest
import transformers
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from tests.cards import CARD
from tokenbus_common.errors import RequestError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.protocol.output import StartOutput
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Encode
from tokenbus_common.text.grammar import GrammarCompiler
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import TokenBytes
from tokenbus_tokenizer.input_processor import InputProcessor

TEXTS = ["Hello world", " Hello  world ", "the café 🦀\n\n  日本 is 12.", "<|user|>Hello<|user|> the world</s>"]
CHAT = [{"role": "user", "content": "Hello world"}]
TEMPLATE = "{{ bos_token }}{% for each in messages %}<|user|>\n{{ each.content }} [/INST]{% endfor %}"
ROUTE = Route(request_id="", attempt=0, gateway="", detokenizer="")
SPACES = normalizers.Replace(" ", "▁")
PREPEND = normalizers.Sequence([normalizers.Prepend("▁"), SPACES])
FIRST = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
BYTES = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
STRIPPED = decoders.Sequence([*BYTES, decoders.Strip(" ", 1)])
METASPACE = decoders.Sequence([decoders.Metaspace(prepend_scheme="first"), *BYTES[1:]])
BYTE_LEVEL = pre_tokenizers.ByteLevel(add_prefix_space=False)
WORDS = pre_tokenizers.Split(Regex(r" ?\p{L}+|\p{N}|\s+"), "isolated")
QWEN = pre_tokenizers.Sequence([WORDS, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])
KINDS = {  # the model type, the tokenizer's class, and the parts of its tokenizer.json
    "mistral": ("mistral", "LlamaTokenizer", None, FIRST, STRIPPED),
    "older mistral": ("mistral", "LlamaTokenizer", PREPEND, None, STRIPPED),
    "metaspace": ("llama", "PreTrainedTokenizerFast", None, FIRST, METASPACE),
    "phi3": ("phi3", "LlamaTokenizer", PREPEND, None, STRIPPED),
    "gemma3": ("gemma3_text", "GemmaTokenizer", SPACES, None, decoders.Sequence(BYTES)),
    "qwen": ("qwen2", "Qwen2Tokenizer", normalizers.NFC(), QWEN, decoders.ByteLevel()),
    "gpt2": ("gpt2", "GPT2Tokenizer", None, BYTE_LEVEL, decoders.ByteLevel()),
}


def save_tokenizer(folder, kind, template=TEMPLATE):
    family, name, normalizer, pre_tokenizer, decoder = KINDS[kind]
    pieces, special = not isinstance(decoder, decoders.ByteLevel), ["<unk>", "<s>", "</s>"]
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace() if pieces else BYTE_LEVEL
    first = special + [f"<0x{byte:02X}>" for byte in range(256) if pieces]
    alphabet = [] if pieces else pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=first, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(["Hello world, the Hello is here"], trainer)
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = Tokenizer(models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"])), byte_fallback=pieces))
    tokenizer.normalizer, tokenizer.pre_tokenizer, tokenizer.decoder = normalizer, pre_tokenizer, decoder
    tokenizer.add_special_tokens([*special, AddedToken("<|user|>", rstrip=kind == "phi3", normalized=False)])
    if pieces:
        tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    names = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "tokenizer_class": name}
    (folder / "tokenizer_config.json").write_text(json.dumps({**names, "chat_template": template}))
    (folder / "config.json").write_text(json.dumps({"model_type": family}))
    return ModelFiles(str(folder), None)


class Pipeline:
    def __init__(self, files):
        self.files, self.card = files, CARD.model_copy(update={"vocab_size": 512, "eos_token_ids": [2]})
        self.theirs = transformers.AutoTokenizer.from_pretrained(files.folder)
        self._preparer, self._spelling = InputProcessor(files, self.card), TokenBytes(read_tokenizer(files))

    def prepare(self, **ask):
        return self._preparer.prepare(Encode(route=ROUTE, request=InferenceRequest(**ask), recovery_timeout=1))

    def reply(self, submit, tokens, delivered=0):
        """Its echo, and the text of each token that is yet to be delivered."""
        fields = {
            "sampling": submit.sampling,
            "parser_config": submit.parser_config,
            "echo_token_ids": submit.prompt_token_ids,
        }
        reply = Reply(
            self._spelling, StartOutput(route=ROUTE, output_token_ids=tokens[:delivered], num_cached_tokens=0, **fields)
        )
        pieces = [reply.add(token, None, None) for token in tokens[delivered:]]
        return pieces[0][1].echo, [text for text, _ in pieces]


@pytest.fixture(scope="module", params=KINDS)
def ours(request, tmp_path_factory):
    return Pipeline(save_tokenizer(tmp_path_factory.mktemp("kind"), request.param))


def test_prompts_and_their_echoes(ours):
    expected = ours.theirs.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
    assert ours.prepare(chat={"messages": CHAT}).prompt_token_ids == expected
    for text, special in [(text, special) for text in TEXTS for special in (True, False)]:
        submit = ours.prepare(prompt=text, add_special_tokens=special)
        assert submit.prompt_token_ids == ours.theirs.encode(text, add_special_tokens=special)
        assert ours.reply(submit, [0])[0] == ours.theirs.decode(submit.prompt_token_ids)
        assert ours.prepare(task="detokenize", prompt=submit.prompt_token_ids).text == ours.theirs.decode(
            submit.prompt_token_ids
        )


def test_a_chats_reply_is_a_text_of_its_own_wherever_it_is_taken_up(ours):
    submit = ours.prepare(chat={"messages": CHAT})
    for tokens in map(ours.theirs.encode, TEXTS):
        texts = ours.reply(submit, tokens)[1]
        assert "".join(texts) == ours.theirs.decode(tokens, skip_special_tokens=True)
        assert all(ours.reply(submit, tokens, cut)[1] == texts[cut:] for cut in range(len(tokens)))


def test_a_completion_continues_its_prompt(ours):
    submit = ours.prepare(prompt="the")
    for tokens in map(ours.theirs.encode, TEXTS):
        whole = ours.theirs.decode(submit.prompt_token_ids + tokens, skip_special_tokens=True)
        assert "the" + "".join(ours.reply(submit, tokens)[1]) == whole


def test_a_reply_is_spelled_as_its_grammar_has_read_it(ours):
    submit = ours.prepare(chat={"messages": CHAT}, sampling={"structured_outputs": {"choice": [" Hello 🦀"]}})
    matcher, tokens = GrammarCompiler(ours.files, ours.card).new_matcher(submit.grammar), []
    while not matcher.is_accepting():
        tokens.append(max(token for token, bias in enumerate(matcher.compute_logit_bias()) if bias))
        assert matcher.consume_token(tokens[-1])
    assert "".join(ours.reply(submit, tokens)[1]) == " Hello 🦀"


def test_a_chat_needs_a_template(tmp_path):
    with pytest.raises(RequestError, match="template") as refusal:
        Pipeline(save_tokenizer(tmp_path, "gpt2", template=None)).prepare(chat={"messages": CHAT})
    assert refusal.value.code == "invalid_request"
