"""Editing a saved model's config.json, and comparing a built-in family's logits with those of transformers."""

import json
import shutil

import torch

from tests.models import TINY, cpu, exact_cpu_backend, our_logits, transformers_logits
from tokenbus_worker.backends.reference import ReferenceBackend

TOKEN_IDS = torch.randint(TINY["vocab_size"], (300,), generator=torch.Generator().manual_seed(0)).tolist()
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def edit_config(folder, **changes):
    """Change settings in place. A value of None removes a setting."""
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({name: value for name, value in config.items() if value is not None}))


def copy_with_config(source, target, **changes):
    """Copy a saved model, and change settings of the copy. Returns `target`."""
    shutil.copytree(source, target)
    edit_config(target, **changes)
    return target


def assert_logits_match_transformers(folder, transformers_folder=None, **loader_options):
    """Check the reference and CPU backends. transformers loads `transformers_folder`, which is `folder` by default."""
    expected = transformers_logits(transformers_folder or folder, TOKEN_IDS)
    reference_logits = our_logits(folder, ReferenceBackend(cpu(), torch.float32), TOKEN_IDS, **loader_options)
    assert (reference_logits - expected).abs().max() < 1e-3

    cpu_logits = our_logits(folder, exact_cpu_backend(), TOKEN_IDS, **loader_options)
    token_errors = (cpu_logits - expected).abs().amax(1)
    # The CPU backend's fp16 KV cache may change an MoE router's choice for a few tokens.
    assert token_errors.quantile(0.95) < 3e-2
