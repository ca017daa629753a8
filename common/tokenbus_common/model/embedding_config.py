"""What a sentence-transformers model's files say of its input: the longest text, and the prompts ahead of one."""

from tokenbus_common.errors import FatalError
from tokenbus_common.json_types import Json

MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"

# As RoBERTa does, these model types number their positions from pad_token_id + 1.
OFFSET_POSITION_MODEL_TYPES = (
    "camembert",
    "data2vec-text",
    "esm",
    "ibert",
    "longformer",
    "luke",
    "mpnet",
    "roberta",
    "roberta-prelayernorm",
    "xlm-roberta",
    "xlm-roberta-xl",
    "xmod",
)
ENCODER_MODEL_TYPES = ("bert", "deberta-v2", "distilbert", "electra", "modernbert", *OFFSET_POSITION_MODEL_TYPES)


def max_input_length(max_positions: int, config: Json, transformer_config: Json, tokenizer_config: Json) -> int:
    """The tokens that sentence-transformers would keep of a text, and that the encoder has positions for."""
    if config.get("model_type") in OFFSET_POSITION_MODEL_TYPES:
        pad_token_id = config.get("pad_token_id")
        max_positions -= 1 + (pad_token_id if isinstance(pad_token_id, int) else 1)
    # From version 6, sentence-transformers saves the length in the tokenizer's config alone.
    stated_length = transformer_config.get("max_seq_length") or tokenizer_config.get("model_max_length")
    if stated_length is None:
        return max_positions
    if not isinstance(stated_length, int | float) or stated_length < 1:
        raise FatalError(f"max_seq_length or model_max_length is {stated_length!r}, and must be a positive number")
    return int(min(max_positions, stated_length))


def check_is_no_encoder(name: str, config: Json) -> None:
    """For a model that is about to be served as a generator of text."""
    is_encoder = config.get("model_type") in ENCODER_MODEL_TYPES or "ForMaskedLM" in str(config.get("architectures"))
    if is_encoder and not config.get("is_decoder"):
        raise FatalError(
            f"{name} is an encoder, which generates no text. For embeddings it needs the modules.json that "
            "sentence-transformers saves, and for reranking a classifier with one label"
        )


def check_has_one_label(name: str, config: Json) -> None:
    labels = config.get("id2label")
    num_labels = len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)
    if num_labels != 1:
        raise FatalError(f"{name} is a classifier with {num_labels} labels. Only a reranker, which has one, is served")


def named_prompts(model_config: Json) -> dict[str, str]:
    """As in sentence-transformers, every model has a "query" and a "document", which are empty unless it sets them."""
    prompts = model_config.get("prompts") or {}
    if not isinstance(prompts, dict) or not all(isinstance(text, str | None) for text in prompts.values()):
        raise FatalError(f"the prompts in {MODEL_CONFIG} must be a map from names to texts")
    return {"query": "", "document": ""} | {name: text or "" for name, text in prompts.items()}


def default_prompt(model_config: Json) -> str:
    """The text that goes ahead of an input whose request names no prompt."""
    name = model_config.get("default_prompt_name")
    if name is None:
        return ""
    prompts = named_prompts(model_config)
    if str(name) not in prompts:
        raise FatalError(f"the default_prompt_name in {MODEL_CONFIG} is {name!r}, which is none of its prompts")
    return prompts[str(name)]
