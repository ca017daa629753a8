"""Small random models, made by transformers, and tokenbus's own logits for them."""

import numpy as np
import torch
import transformers

from tokenbus_common.model_files import ModelFiles
from tokenbus_common.settings import RankSettings, WorkerSettings
from tokenbus_common.vocabulary import STAND_IN_TEMPLATE, read_tokenizer
from tokenbus_worker.batch import Batch, pack
from tokenbus_worker.checkpoint import SafetensorsCheckpoint
from tokenbus_worker.devices.cpu import CpuDevice
from tokenbus_worker.loader import Loader
from tokenbus_worker.models import read_family
from tokenbus_worker.ranks import Ranks

TINY = {
    "vocab_size": 333,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "head_dim": 24,
    "max_position_embeddings": 4096,
    "initializer_range": 0.15,
    "eos_token_id": 332,
}


def save_tiny_model(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", seed=0, **settings):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **{**TINY, **settings})
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # ones and zeros would hide a norm or a bias that is left out
            parameter += torch.randn_like(parameter) / 4
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    stand_in = read_tokenizer(ModelFiles(str(folder), None))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=stand_in, chat_template=STAND_IN_TEMPLATE)
    tokenizer.save_pretrained(folder)
    return folder


def cpu(threads=2):
    return CpuDevice(WorkerSettings(threads=threads), None)


def loader_for(folder, backend, positions=1024):
    files = ModelFiles(str(folder), None)
    checkpoint = SafetensorsCheckpoint(files.weight_files(), None)
    return read_family(files), Loader(
        checkpoint, backend, Ranks(RankSettings(), "gloo"), torch.device("cpu"), positions
    )


def our_logits(folder, backend, tokens):
    """For every position, on the CPU."""
    family, loader = loader_for(folder, backend, len(tokens))
    model, blocks = family.build(loader), -(-len(tokens) // 16)
    memory = torch.tensor([tokens + list(range(blocks))], dtype=torch.int32)
    packed = torch.from_numpy(pack(*np.array([[0], [0], [len(tokens)]])))
    batch = Batch.over(packed, len(tokens), 1, memory[:, : len(tokens)], memory[:, len(tokens) :])
    return model.logits(model(batch, model.caches(blocks))).clone()


def transformers_logits(folder, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]
