"""ModelInfo: what it makes of config.json, of the rope's flags and of adapters."""

import json

import pytest
import transformers
from pydantic import ValidationError

from tests.model_info import save_adapter
from tests.models import save_tiny_model
from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import MAX_ADAPTERS, adapter_folder
from tokenbus_common.model.config import ORIGINAL_LENGTH
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.settings import ModelSettings, ModelSource

PLAIN = {"vocab_size": 9, "max_position_embeddings": 100}
YARN = {"rope_type": "yarn", "factor": 4.0, ORIGINAL_LENGTH: 50}
GEMMA = {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
PHI = {"rope_scaling": {"type": "longrope", "long_factor": [2]}, ORIGINAL_LENGTH: 20}


@pytest.fixture
def read_info(tmp_path):
    def read(config=PLAIN, **settings):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model_info(
            ModelFiles(str(tmp_path), None), "model", ModelSettings(load_format="random", **settings)
        )

    return read


def test_a_wrapper_gives_its_text_model_with_the_defaults_of_transformers(read_info, tmp_path):
    inner = {"model_type": "gemma3_text", "dtype": "float16", "eos_token_id": None}
    outer = {"eos_token_id": [1, 106], "quantization_config": {"bits": 4}, "tie_word_embeddings": False}
    info = read_info({"model_type": "gemma3", "text_config": inner, "torch_dtype": "bfloat16", **outer})
    theirs = transformers.Gemma3TextConfig()
    defaults = {"vocab_size": theirs.vocab_size, "max_position_embeddings": theirs.max_position_embeddings}
    assert ModelFiles(str(tmp_path), None).config() == {**inner, **outer, **defaults}
    assert (info.vocab_size, info.max_total_tokens, info.eos_token_ids) == (*defaults.values(), [1, 106])


def test_gpt2_has_its_positions_and_no_rope(read_info):
    config = {"vocab_size": 9, "n_positions": 64}
    assert read_info(config).max_total_tokens == 64
    with pytest.raises(FatalError, match="no rope"):
        read_info(config, rope_factor=2)


@pytest.mark.parametrize(
    ("rope_config", "flags", "rope_type", "original"),
    [
        ({}, {}, "linear", 100),
        ({"rope_parameters": {"rope_type": "default"}}, {"rope_scaling": "dynamic"}, "dynamic", 100),
        ({"rope_scaling": YARN}, {}, "yarn", 50),
        ({"rope_parameters": {"full_attention": YARN}}, {"rope_scaling": "llama3"}, "llama3", 50),
        (GEMMA, {}, "linear", 50),
        (PHI | {ORIGINAL_LENGTH: 40}, {"rope_scaling": "yarn"}, "yarn", 40),
    ],
)
def test_the_flags_stretch_the_original_context(read_info, rope_config, flags, rope_type, original):
    info = read_info(PLAIN | rope_config, rope_factor=3, **flags)
    assert info.rope == {"rope_type": rope_type, "factor": 3, ORIGINAL_LENGTH: original}
    assert info.max_total_tokens == 3 * original


@pytest.mark.parametrize(
    ("rope_config", "maximum"),
    [
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 200),
        ({"rope_parameters": {"full_attention": YARN}}, 200),
        ({"rope_scaling": {**YARN, "factor": 1.5}}, 100),
        ({"rope_scaling": {**YARN, "rope_type": "llama3"}}, 100),
    ],
)
def test_the_configs_own_rope_allows_a_longer_context_on_request(read_info, rope_config, maximum):
    assert (read_info(PLAIN | rope_config).max_total_tokens, read_info(PLAIN | rope_config).rope) == (100, {})
    assert read_info(PLAIN | rope_config, max_total_tokens=maximum).max_total_tokens == maximum
    with pytest.raises(FatalError, match=f"context length is {maximum}"):
        read_info(PLAIN | rope_config, max_total_tokens=maximum + 1)


def test_a_kind_of_rope_needs_a_factor():
    with pytest.raises(ValidationError, match="needs --rope-factor"):
        ModelSettings(rope_scaling="yarn")


def test_a_copy_of_an_adapter_must_be_the_same(read_info, tmp_path):
    listing = f"a={save_adapter(tmp_path / 'a')}, b={save_adapter(tmp_path / 'b')}"
    first, second = read_info(lora_adapters=listing).adapters
    assert (first.name, second.name, adapter_folder(second, ModelSource())) == ("a", "b", tmp_path / "b")
    save_adapter(tmp_path / "b", b"trained further")
    with pytest.raises(FatalError, match=r"adapter b .* differs"):
        adapter_folder(second, ModelSource())


@pytest.mark.parametrize(
    ("listing", "cause"),
    [
        ("a", "NAME=PATH"),
        ("a b=/x", "no name"),
        ("a=/x,a=/y", "twice"),
        ("served=/x", "the model itself"),
        ("tgi=/x", "the model itself"),
        ("a={0}/absent", "adapter a: there is no folder"),
        ("a={0}", "no adapter_config.json"),
        pytest.param(",".join(f"{n}=/x" for n in range(MAX_ADAPTERS + 1)), "the limit", id="too many"),
    ],
)
def test_a_bad_list_of_adapters_is_refused(read_info, tmp_path, listing, cause):
    with pytest.raises(FatalError, match=cause):
        read_info(lora_adapters=listing.format(tmp_path), served_model_name="served")


@pytest.mark.parametrize("flag", [{"lora_adapters": "a=/x"}, {"rope_factor": 2}])
def test_an_embedding_model_takes_no_adapter_and_no_rope(read_info, tmp_path, flag):
    (tmp_path / "modules.json").write_text("[]")
    with pytest.raises(FatalError, match="embedding model"):
        read_info(**flag)


@pytest.mark.parametrize(
    ("rope_config", "cause"),
    [(GEMMA, "from 100 to 75 tokens.*at least 2"), ({"rope_scaling": YARN}, "would cut"), (PHI, "longrope")],
)
def test_a_factor_that_would_not_stretch_is_refused(read_info, rope_config, cause):
    with pytest.raises(FatalError, match=cause):
        read_info(PLAIN | rope_config, rope_factor=1.5)


def test_gemmas_context_already_includes_its_factor(read_info):
    with pytest.raises(FatalError, match="context length is 100"):
        read_info(PLAIN | GEMMA, max_total_tokens=101)
    assert read_info(PLAIN | GEMMA, rope_factor=4, rope_scaling="dynamic").rope["max_position_embeddings"] == 50


@pytest.mark.parametrize(
    ("file", "auto_map", "auto_class"),
    [
        ("config.json", {"AutoModel": "other/repo--file.Class"}, "AutoModel"),
        ("config.json", {"AutoConfig": "/elsewhere/file.Class"}, "AutoTokenizer"),
        ("tokenizer_config.json", {"AutoTokenizer": [None, "other/repo--file.Class"]}, "AutoTokenizer"),
        ("tokenizer_config.json", ["repo--file.Class", None], "AutoTokenizer"),
    ],
)
def test_trust_does_not_reach_beyond_the_repository(read_info, tmp_path, file, auto_map, auto_class):
    read_info(
        PLAIN | {"auto_map": {"AutoTokenizer": "names/no-code", "AutoModelForMaskedLM": "never/loaded--file.Class"}}
    )
    files = ModelFiles(str(tmp_path), None)
    files.fetch_code(auto_class)
    (tmp_path / file).write_text(json.dumps({"auto_map": auto_map}))
    with pytest.raises(FatalError, match="only the repository's own code"):
        files.fetch_code(auto_class)


def test_a_single_weight_file_wins_over_a_stale_shard_index_as_in_transformers(tmp_path):
    save_tiny_model(tmp_path, shard_size="100KB")
    assert len(ModelFiles(str(tmp_path), None).weight_files()) > 1
    (tmp_path / "model.safetensors").touch()
    assert ModelFiles(str(tmp_path), None).weight_files() == [tmp_path / "model.safetensors"]


@pytest.mark.parametrize(
    "change",
    [
        {"fingerprint": "1"},
        {"weights_digest": "1"},
        {"random_weights": False},
        {"eos_token_ids": [7]},
        {"rope": {"factor": 2}},
        {"chat_template": "{{ messages }}"},
        {"tool_call_format": "llama3"},
    ],
)
def test_whatever_would_change_a_reply_changes_the_digest(read_info, change):
    info = read_info()
    assert info.model_copy(update=change).digest != info.digest
    assert info.model_copy(update={"name": "renamed", "max_total_tokens": 50}).digest == info.digest
