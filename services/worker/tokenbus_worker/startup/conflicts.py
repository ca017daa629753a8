"""Refusing the settings that a model rules out. Its config and tokenizer decide, so no weights are downloaded first."""

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.settings import WorkerSettings
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.models.interface import ModelConfig
from tokenbus_worker.models.llama import Layered
from tokenbus_worker.weights.quantization.formats import choose_format


def check_settings(name: str, family: ModelConfig, settings: WorkerSettings) -> None:
    """For the served model and the draft model alike."""
    if settings.quantize and family.quantization_config:
        code_type = choose_format(family.quantization_config).quant_type
        raise FatalError(f"--quantize is for ordinary weights, and those of {name} are {code_type}")
    if settings.speculate and isinstance(family, Layered) and family.recurrent:
        raise FatalError(
            f"--speculate cannot be used with {name}, a recurrent model, whose state cannot take a draft back"
        )
    if not isinstance(family, DecoderConfig) and any(map(int, (settings.cuda_graphs or "0").split(","))):
        raise FatalError(f"--cuda-graphs cannot be used with {name}, which runs on transformers' modelling code")


def check_vocabulary(name: str, served: ModelFiles, draft: ModelFiles) -> None:
    ours, theirs = (read_tokenizer(each).get_vocab(with_added_tokens=False) for each in (served, draft))
    if ours != theirs:
        raise FatalError(f"--draft-model {draft.source} has another vocabulary than {name}")
