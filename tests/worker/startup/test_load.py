"""Which backend a worker loads on, and what it reports."""

import json
import shutil
import sys

import pytest
from structlog.testing import capture_logs

from tests.models import FAMILY_SETTINGS
from tests.worker.workers import NUM_BLOCKS, new_worker, start, start_new_worker, welcome_for
from tokenbus_common.errors import FatalError


def test_the_default_is_the_cpu_backend_with_the_checkpoints_dtype(tiny_model):
    started = start_new_worker(tiny_model)
    assert started.registration.numerics_id.startswith("cpu/")
    assert "bfloat16" in started.registration.numerics_id
    assert started.capacity.num_blocks == NUM_BLOCKS


def test_flags_choose_another_backend_and_dtype(tiny_model):
    started = start_new_worker(tiny_model, disable_custom_kernels=True, dtype="float16")
    backend, *_, dtype, _ = started.registration.numerics_id.split()
    assert backend == "reference"
    assert dtype == "float16"


def test_without_its_kernels_a_worker_runs_on_reference_and_says_why(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "tokenbus_worker.backends.cpu._portable", None)
    with capture_logs() as log_lines:
        started = start_new_worker(tiny_model)
    assert started.registration.numerics_id.startswith("reference")
    assert "compiler" in log_lines[0]["cause"]
    with pytest.raises(FatalError, match="not built"):
        start_new_worker(tiny_model, backend="cpu")


@pytest.mark.parametrize(
    ("config_changes", "settings", "max_draft_tokens"),
    [
        ({}, {}, 4),
        ({}, {"speculate": 0}, 0),
        ({}, {"backend": "reference"}, 0),
        ({}, {"backend": "reference", "speculate": 2}, 2),
        ({"model_type": "lfm2", **FAMILY_SETTINGS["lfm2"]}, {}, 0),
        ({"model_type": "olmo2"}, {}, 0),
    ],
    ids=["default", "off", "reference", "asked for", "recurrent", "fallback"],
)
def test_drafts_are_on_by_default_only_where_they_keep_the_text(
    tiny_model, tmp_path, config_changes, settings, max_draft_tokens
):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | config_changes))
    capacity = start(new_worker(**settings), welcome_for(folder, load_format="random")).capacity
    assert capacity.max_draft_tokens == max_draft_tokens
    assert bool(capacity.draft_rows) == bool(max_draft_tokens)
