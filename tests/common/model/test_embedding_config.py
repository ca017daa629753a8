import pytest
import torch
import transformers

from tokenbus_common.errors import FatalError
from tokenbus_common.model.embedding_config import default_prompt, max_input_length

SIZES = {"vocab_size": 9, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("model_type", "pad_token_id"), [("bert", 0), ("roberta", 1), ("xlm-roberta", 0), ("camembert", 1), ("mpnet", 1)]
)
def test_the_longest_input_is_the_longest_that_the_encoder_can_run(model_type, pad_token_id):
    config = transformers.AutoConfig.for_model(
        model_type, max_position_embeddings=20, pad_token_id=pad_token_id, **SIZES
    )
    model = transformers.AutoModel.from_config(config)
    length = max_input_length(20, config.to_dict(), {}, {"model_max_length": 1e30})
    assert model(torch.full((1, length), 5)).last_hidden_state.shape[1] == length
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, length + 1), 5))


def test_a_stated_length_wins_over_the_tokenizers():
    assert max_input_length(512, {}, {"max_seq_length": 256}, {"model_max_length": 128}) == 256
    assert max_input_length(512, {}, {}, {"model_max_length": 128}) == 128


def test_only_a_prompt_that_is_named_as_the_default_applies():
    prompts = {"query": "Q: "}
    assert default_prompt({"prompts": prompts, "default_prompt_name": None}) == ""
    assert default_prompt({"prompts": prompts, "default_prompt_name": "query"}) == "Q: "
    with pytest.raises(FatalError, match="none of its prompts"):
        default_prompt({"prompts": prompts, "default_prompt_name": "other"})
    with pytest.raises(FatalError, match="a map from names to texts"):
        default_prompt({"prompts": {"query": 1}, "default_prompt_name": "query"})
