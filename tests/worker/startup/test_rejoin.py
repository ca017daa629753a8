"""What a loaded worker does when the scheduler comes back with other settings or another version of the model."""

import json
import re
import shutil

import pytest
import transformers
from structlog.testing import capture_logs

from tests.models import TINY, save_adapter, save_tiny_model
from tests.worker.steps import make_step, new_sequence
from tests.worker.workers import new_worker, start, welcome_for
from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import HUB


def loaded_worker(welcome, **settings):
    worker = new_worker(**settings)
    start(worker, welcome)
    return worker


def rejoin(worker, welcome):
    """Returns the capacity that the worker reports, and checks that it has loaded nothing."""
    worker.reset(now=0)
    with capture_logs() as log_lines:
        started = start(worker, welcome)
    assert "loaded" not in [line["event"] for line in log_lines]
    return started.capacity


def generate(worker, sequence, num_steps):
    prefill = make_step({0: len(sequence.token_ids)}, [sequence])
    decode = make_step({0: 1})
    token_ids = []
    for number, step in enumerate([prefill] + [decode] * (num_steps - 1)):
        worker.receive(HUB, step.model_copy(update={"number": number}), now=0)
        [(_, result)] = worker.tick(now=0)
        token_ids += result.token_ids
    return token_ids


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A model that the test may change."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture
def publish(tmp_path):
    """Puts a folder into a Hub cache as one commit. Returns the welcome of a scheduler that serves that commit."""

    def welcome_for_commit(folder, commit, hub_digest):
        snapshot = shutil.copytree(folder, tmp_path / "models--our--model" / "snapshots" / commit, dirs_exist_ok=True)
        welcome = welcome_for(snapshot)
        on_the_hub = {"source": "our/model", "commit": commit, "snapshot": str(snapshot), "hub_digest": hub_digest}
        model = welcome.model.model_copy(update={**on_the_hub, "weights_digest": None})
        return welcome.model_copy(update={"model": model})

    return welcome_for_commit


def test_lower_limits_are_obeyed_and_can_be_lifted_again(tiny_model):
    original = welcome_for(tiny_model, max_batch_size=8, max_batch_tokens=100)
    lower = welcome_for(tiny_model, max_batch_size=3, max_batch_tokens=6, max_total_tokens=50)
    worker = loaded_worker(original, speculate=2)
    for welcome in (lower, original):
        assert rejoin(worker, welcome) == start(new_worker(speculate=2), welcome).capacity


def test_drafts_stay_within_a_lower_token_budget(tiny_model):
    worker = loaded_worker(welcome_for(tiny_model), speculate=4, draft_model=str(tiny_model))
    rejoin(worker, welcome_for(tiny_model, max_batch_tokens=3))
    generate(worker, new_sequence(0, [1, 2], temperature=0), num_steps=1)
    decode = make_step({0: 1}).model_copy(update={"number": 1, "num_lookahead_tokens": {0: 4}})
    worker.receive(HUB, decode, now=0)
    [(_, result)] = worker.tick(now=0)
    assert result.num_draft_tokens == {0: 2}


def test_a_rank_pads_its_batches_like_one_that_loads_under_the_lower_limit(tiny_model, monkeypatch):
    worker = loaded_worker(welcome_for(tiny_model), cuda_graphs="4,8", speculate=0)
    captured = []
    monkeypatch.setattr("tokenbus_worker.batching.graphs.GraphRunner.capture", lambda _, sizes: captured.append(sizes))
    lower = welcome_for(tiny_model, max_batch_size=6)
    rejoin(worker, lower)
    loaded_worker(lower, cuda_graphs="4,8", speculate=0)
    assert [sizes.decode for sizes in captured] == [[4, 6], [4, 6]]


def test_naming_a_default_changes_nothing(tiny_model):
    worker = loaded_worker(welcome_for(tiny_model))
    assert rejoin(worker, welcome_for(tiny_model, max_batch_size=64, max_batch_tokens=256)).max_batch_size == 64


def test_another_watermark_is_obeyed(tiny_model):
    sequence = new_sequence(0, [1], seed=1, watermark=True)
    changed = welcome_for(tiny_model, watermark_gamma=0.1, watermark_delta=50)
    worker = loaded_worker(welcome_for(tiny_model))
    before = generate(worker, sequence, num_steps=10)
    rejoin(worker, changed)
    after = generate(worker, sequence, num_steps=10)
    assert after == generate(loaded_worker(changed), sequence, num_steps=10)
    assert after != before


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        ({"max_batch_size": 4}, {"max_batch_size": 8}, "--max-batch-size is now 8 and was 4"),
        ({"max_batch_size": 4}, {}, "--max-batch-size is now 64 and was 4"),
        ({}, {"max_batch_tokens": 512}, "--max-batch-tokens is now 512 and was 256"),
        ({"max_total_tokens": 100}, {}, "--max-total-tokens is now 4096 and was 100"),
        ({}, {"load_format": "random"}, "--load-format is now random and was safetensors"),
        ({"rope_factor": 4}, {"rope_factor": 2}, "--rope-factor is now 2.0 and was 4.0"),
        ({"rope_factor": 2}, {"rope_factor": 2, "rope_scaling": "yarn"}, "--rope-scaling is now yarn and was linear"),
        (
            {"rope_factor": 2, "rope_scaling": "dynamic"},  # this rope's frequencies follow from the length
            {"rope_factor": 2, "rope_scaling": "dynamic", "max_total_tokens": 100},
            "--max-total-tokens is now 100 and was 8192",
        ),
    ],
)
def test_a_setting_that_cannot_be_obeyed_is_named_with_both_values(tiny_model, before, after, message):
    worker = loaded_worker(welcome_for(tiny_model, **before))
    with pytest.raises(FatalError, match=re.escape(message)):
        rejoin(worker, welcome_for(tiny_model, **after))


@pytest.mark.parametrize(("model_type", "rope_type"), [("phi3", "su"), ("phi3", "yarn"), ("olmo2", "longrope")])
def test_longrope_is_bound_to_its_length_under_every_name(folder, model_type, rope_type):
    """Its factors depend on --max-total-tokens, and so do the keys in a cached block."""
    num_freqs = json.loads((folder / "config.json").read_text())["head_dim"] // 2
    rope = {"type": rope_type, "short_factor": [1.0] * num_freqs, "long_factor": [4.0] * num_freqs}
    edit_json(
        folder / "config.json",
        model_type=model_type,
        rope_parameters=None,
        rope_scaling=rope,
        original_max_position_embeddings=128,
    )
    long, short = (welcome_for(folder, load_format="random", max_total_tokens=length) for length in (200, 100))
    worker = new_worker()
    assert start(worker, long).registration.kv_format != start(new_worker(), short).registration.kv_format
    with pytest.raises(FatalError, match="--max-total-tokens is now 100 and was 200"):
        rejoin(worker, short)


def test_another_adapter_is_named(tiny_model, tmp_path):
    save_adapter(tmp_path / "adapter", tiny_model, target_modules=["q_proj"])
    worker = loaded_worker(welcome_for(tiny_model))
    with pytest.raises(FatalError, match=r"--lora-adapters is now tuned \(\w+\) and was unset"):
        rejoin(worker, welcome_for(tiny_model, lora_adapters=f"tuned={tmp_path / 'adapter'}"))


def test_an_embedding_worker_obeys_any_limits_but_not_another_pooling(tmp_path):
    config = transformers.BertConfig(
        vocab_size=50, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    transformers.BertModel(config).save_pretrained(tmp_path)
    (tmp_path / "tokenizer.json").write_text("{}")
    (tmp_path / "modules.json").write_text(json.dumps([{"type": "Pooling", "path": "1_Pooling"}]))
    pooling = tmp_path / "1_Pooling" / "config.json"
    pooling.parent.mkdir()
    pooling.write_text(json.dumps({"pooling_mode_cls_token": True}))
    worker = loaded_worker(welcome_for(tmp_path, max_batch_size=2), kv_cache_tokens=None)

    higher = welcome_for(tmp_path, max_batch_size=9, max_batch_tokens=5000)
    assert rejoin(worker, higher) == start(new_worker(kv_cache_tokens=None), higher).capacity
    with pytest.raises(FatalError, match="--max-batch-tokens"):
        rejoin(worker, welcome_for(tmp_path, max_batch_tokens=5))
    edit_json(pooling, pooling_mode_mean_tokens=True)
    with pytest.raises(FatalError, match=re.escape("1_Pooling/config.json")):
        rejoin(worker, welcome_for(tmp_path, served_model_name="pooled"))


def test_a_commit_that_keeps_the_weights_loads_nothing(folder, publish):
    worker = loaded_worker(publish(folder, "a" * 40, hub_digest="same"))
    rejoin(worker, publish(folder, "b" * 40, hub_digest="same"))
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    rejoin(worker, publish(folder, "c" * 40, hub_digest="same"))


def test_one_commit_has_the_same_weights_whether_or_not_the_scheduler_could_list_them(folder, publish):
    commit = "a" * 40
    worker = loaded_worker(publish(folder, commit, hub_digest=commit))
    rejoin(worker, publish(folder, commit, hub_digest="listed"))


def test_a_commit_with_other_weights_is_refused(folder, publish):
    worker = loaded_worker(publish(folder, "a" * 40, hub_digest="old"))
    with pytest.raises(FatalError, match="the weights' version is now new and was old"):
        rejoin(worker, publish(folder, "b" * 40, hub_digest="new"))


def test_other_weights_in_the_same_folder_are_refused(folder):
    worker = loaded_worker(welcome_for(folder))
    save_tiny_model(folder, seed=1)
    with pytest.raises(FatalError, match="the weights' version is now"):
        rejoin(worker, welcome_for(folder))


def test_another_config_for_the_same_weights_is_refused(folder):
    worker = loaded_worker(welcome_for(folder))
    edit_json(folder / "config.json", rms_norm_eps=0.1)
    with pytest.raises(FatalError, match=re.escape("the hash of config.json is now")):
        rejoin(worker, welcome_for(folder))


def test_a_grammar_ends_with_the_eos_token_that_a_new_version_adds(folder):
    new_eos = TINY["eos_token_id"] - 1
    worker = loaded_worker(welcome_for(folder))
    edit_json(folder / "generation_config.json", eos_token_id=new_eos)
    rejoin(worker, welcome_for(folder))
    sequence = new_sequence(0, [1], grammar='start: "a"', logit_bias={new_eos: 100}, temperature=0)
    assert generate(worker, sequence, num_steps=2)[1] == new_eos
