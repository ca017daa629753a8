"""The tokenizer, the special tokens and the chat templates that a GGUF file's metadata describes."""

from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from tokenbus_common.errors import FatalError
from tokenbus_common.model.gguf.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from tokenbus_common.model.gguf.reader import GgufFile

SPACE = "▁"  # as SentencePiece writes it
# A file has room for one EOS token, where generation_config.json lists several. llama.cpp knows the others by name.
END_TOKENS = (
    *("<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>", "<turn|>", "<|tool_response>"),
)
HARMONY_END_TOKENS = ("<|return|>", "<|call|>", "<|endoftext|>")  # There, <|end|> only ends a part of a reply.
ADDED_TYPES = frozenset(map(int, (TokenType.UNKNOWN, TokenType.CONTROL, TokenType.USER_DEFINED)))
PHI3_UNSTRIPPED_TOKENS = ("<unk>", "<s>", "<|endoftext|>")


class GgufVocabulary:
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._tokens: list[str] = file.require("tokenizer.ggml.tokens", list)
        self._types = self._list_by_token("token_type", default=TokenType.NORMAL)
        self._added_ids = [token_id for token_id, kind in enumerate(self._types) if kind in ADDED_TYPES]
        self._pre_tokenizer = self._find_pre_tokenizer()  # None for SentencePiece

    def eos_token_ids(self) -> list[int]:
        stated = [self._token_id(role) for role in ("eos", "eot", "eom")]
        is_harmony = self._file.get("general.architecture", str) == "gpt-oss"
        end_tokens = HARMONY_END_TOKENS if is_harmony else END_TOKENS
        named = [token_id for token_id in self._added_ids if self._tokens[token_id] in end_tokens]
        return [token_id for token_id in dict.fromkeys(stated + named) if token_id is not None]

    def tokenizer_config(self) -> dict[str, Any]:
        """What a chat template needs of tokenizer_config.json."""
        config: dict[str, Any] = {"chat_template": self._chat_templates()}
        for field, role in {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}.items():
            token_id = self._token_id(role)
            # transformers would make a special token of an ordinary one, and so change how texts are encoded.
            if token_id is not None and self._types[token_id] in ADDED_TYPES:
                config[f"{field}_token"] = self._tokens[token_id]
        return config

    def tokenizer(self) -> Tokenizer:
        try:
            tokenizer = self._byte_level(self._pre_tokenizer) if self._pre_tokenizer else self._sentencepiece()
            tokenizer.add_tokens(self._added_tokens())
            tokenizer.post_processor = self._post_processor()
        except FatalError:
            raise
        except Exception as error:  # tokenizers raises nothing narrower
            raise FatalError(f"the tokenizer in {self._file.path} is broken: {str(error)[:200]}") from None
        return tokenizer

    def _find_pre_tokenizer(self) -> PreTokenizer | None:
        file = self._file
        model = file.require("tokenizer.ggml.model", str)
        if model in ("llama", "gemma4"):
            return None
        if model != "gpt2":
            raise FatalError(
                f"{file.path} has a tokenizer of the kind {model[:200]}; gpt2, llama and gemma4 are served"
            )
        name = file.get("tokenizer.ggml.pre", str) or "default"
        if name == "default" and file.get("general.architecture", str) == "gpt2":  # Older files have no name.
            name = "gpt-2"
        if name not in PRE_TOKENIZERS:
            served = ", ".join(PRE_TOKENIZERS)
            raise FatalError(f"{file.path} has the pre-tokenizer {name[:200]}. The served ones are {served}")
        return PRE_TOKENIZERS[name]

    def _byte_level(self, pre_tokenizer: PreTokenizer) -> Tokenizer:
        tokenizer = Tokenizer(
            models.BPE(self._vocab(), self._stored_merges(), ignore_merges=pre_tokenizer.ignore_merges)
        )
        if pre_tokenizer.nfc:
            tokenizer.normalizer = normalizers.NFC()
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in pre_tokenizer.patterns]
        to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, to_bytes])
        tokenizer.decoder = decoders.ByteLevel()
        return tokenizer

    def _sentencepiece(self) -> Tokenizer:
        vocab = self._vocab()
        unknown = next((self._tokens[each] for each in self._added_ids if self._types[each] == TokenType.UNKNOWN), None)
        has_scores = self._file.get("tokenizer.ggml.model", str) == "llama"
        merges = self._merges_by_score(vocab) if has_scores else self._stored_merges()
        tokenizer = Tokenizer(models.BPE(vocab, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
        normalizer_steps: list[normalizers.Normalizer] = [normalizers.Replace(" ", SPACE)]
        decoder_steps = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
        if self._file.get("tokenizer.ggml.add_space_prefix", bool) is not False:
            normalizer_steps.insert(0, normalizers.Prepend(SPACE))
            decoder_steps.append(decoders.Strip(" ", left=1))
        tokenizer.normalizer = normalizers.Sequence(normalizer_steps)
        tokenizer.decoder = decoders.Sequence(decoder_steps)
        return tokenizer

    def _stored_merges(self) -> list[tuple[str, str]]:
        return [tuple(merge.split(" ", 1)) for merge in self._file.get("tokenizer.ggml.merges", list) or []]

    def _merges_by_score(self, vocab: dict[str, int]) -> list[tuple[str, str]]:
        """SentencePiece joins the two neighbours that make the token with the best score, and stores no merges."""
        scores = self._list_by_token("scores", default=0)
        ordinary_ids = [token_id for token_id in vocab.values() if self._types[token_id] == TokenType.NORMAL]
        merges = []
        for token_id in sorted(ordinary_ids, key=scores.__getitem__, reverse=True):
            token = self._tokens[token_id]
            for cut in range(len(token) - 1, 0, -1):  # In a run of one character, the left token grows first.
                if token[:cut] in vocab and token[cut:] in vocab:
                    merges.append((token[:cut], token[cut:]))
        return merges

    def _vocab(self) -> dict[str, int]:
        """Without the unused tokens at the end, which only pad the list to the embedding's size and have no text."""
        num_tokens = len(self._tokens)
        while num_tokens and self._types[num_tokens - 1] == TokenType.UNUSED:
            num_tokens -= 1
        vocab = dict(zip(self._tokens, range(num_tokens), strict=False))
        if len(vocab) != num_tokens:
            raise ValueError("it lists a token twice")
        return vocab

    def _added_tokens(self) -> list[AddedToken]:
        end_ids = self.eos_token_ids()
        # Phi-3's markers swallow the spaces after them, which a file cannot say. Later Phi models have byte-level BPE.
        is_phi3 = self._file.get("general.architecture", str) == "phi3" and self._pre_tokenizer is None
        added_tokens = []
        for token_id in self._added_ids:
            token = self._tokens[token_id]
            is_special = self._types[token_id] != TokenType.USER_DEFINED or token_id in end_ids
            rstrip = is_phi3 and token not in PHI3_UNSTRIPPED_TOKENS
            added_tokens.append(AddedToken(token, special=is_special, normalized=False, rstrip=rstrip))
        return added_tokens

    def _post_processor(self) -> processors.TemplateProcessing:
        adds_bos = self._file.get("tokenizer.ggml.add_bos_token", bool)
        if adds_bos is None:
            adds_bos = self._pre_tokenizer is None or self._pre_tokenizer.adds_bos
        adds_eos = self._file.get("tokenizer.ggml.add_eos_token", bool)
        bos = self._token_id("bos") if adds_bos else None
        eos = self._token_id("eos") if adds_eos else None
        parts = {"bos": bos, "$A": 0, "eos": eos}
        template = [name for name, token_id in parts.items() if token_id is not None]
        special_tokens = [(name, parts[name]) for name in template if name != "$A"]
        return processors.TemplateProcessing(single=template, special_tokens=special_tokens)

    def _chat_templates(self) -> str | dict[str, str] | None:
        default = self._file.get("tokenizer.chat_template", str)
        names = self._file.get("tokenizer.chat_templates", list) or []
        named = {name: self._file.require(f"tokenizer.chat_template.{name}", str) for name in names}
        if named and default:
            named["default"] = default
        return named or default

    def _token_id(self, role: str) -> int | None:
        token_id = self._file.get(f"tokenizer.ggml.{role}_token_id", int)
        is_token = token_id is not None and 0 <= token_id < len(self._tokens)  # A file may say "none" with 2**32 - 1.
        return token_id if is_token else None

    def _list_by_token(self, key: str, default: int) -> list[Any]:
        values = self._file.get(f"tokenizer.ggml.{key}", list) or [default] * len(self._tokens)
        if len(values) != len(self._tokens):
            raise FatalError(f"{self._file.path} is broken: its tokenizer.ggml.{key} must have an entry for each token")
        return values
