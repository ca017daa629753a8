"""How byte-level BPE splits a text into words. A GGUF file stores only a name for that, in tokenizer.ggml.pre."""

from dataclasses import dataclass

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"
UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
CJK = r"[一-龥ࠀ-一가-퟿]+"

GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA3 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN2 = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
QWEN35 = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
TEKKEN = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|\p{{N}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
GPT4O = (
    rf"{LEAD}{UPPER}*{LOWER}+{CONTRACTION}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{SPACES}"
)
DEEPSEEK3 = (
    r"\p{N}{1,3}",
    "[一-龥\u3040-\u309f\u30a0-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{SPACES}",
)
UPPER_NOT_HAN = rf"[{UPPER}&&[^\p{{Han}}]]"
LOWER_NOT_HAN = rf"[{LOWER}&&[^\p{{Han}}]]"
KIMI_K2 = (
    rf"\p{{Han}}+|{LEAD}{UPPER_NOT_HAN}*{LOWER_NOT_HAN}+{CONTRACTION}?|{LEAD}{UPPER_NOT_HAN}+{LOWER_NOT_HAN}*{CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}| ?[^\s\p{{L}}\p{{N}}]+[\r\n]*|{SPACES}"
)


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # Each splits the pieces that the one before has left.
    ignore_merges: bool = False  # A word that is in the vocabulary is one token, whatever the merges make of it.
    adds_bos: bool = False  # unless the file says otherwise
    nfc: bool = False  # Whether the text is first brought to Unicode's normal form C.


_BY_NAMES = {
    "gpt-2 phi-2 mellum": PreTokenizer((GPT2,)),
    "smollm starcoder refact minerva-7b": PreTokenizer((r"\p{N}", GPT2)),
    "llama3 llama-v3 llama-bpe falcon3 pixtral lfm2": PreTokenizer((LLAMA3,), ignore_merges=True, adds_bos=True),
    "dbrx smaug-bpe": PreTokenizer((LLAMA3,)),
    "glm4": PreTokenizer((LLAMA3,), ignore_merges=True),
    "deepseek-v3": PreTokenizer(DEEPSEEK3),
    "kimi-k2": PreTokenizer((KIMI_K2,), ignore_merges=True),
    "qwen2 deepseek-r1-qwen": PreTokenizer((QWEN2,), nfc=True),
    "qwen35": PreTokenizer((QWEN35,), nfc=True),
    "tekken": PreTokenizer((TEKKEN,), ignore_merges=True, adds_bos=True),
    "gpt-4o": PreTokenizer((GPT4O,)),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", CJK, r"\p{N}")),
}
PRE_TOKENIZERS = {name: entry for names, entry in _BY_NAMES.items() for name in names.split()}
