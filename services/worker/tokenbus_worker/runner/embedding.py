"""Running a sentence-transformers model: transformers' own encoder, then the pooling that the model's files name."""

import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.steps import NewSequence, Step, StepResult
from tokenbus_worker.devices.interface import Device

Pooler = Callable[[Tensor], Tensor]  # from [num_tokens, hidden_size] to [hidden_size]

# A model with several pooling modes concatenates their results in this order.
POOLERS: dict[str, Pooler] = {
    "cls_token": lambda hidden_states: hidden_states[0],
    "max_tokens": lambda hidden_states: hidden_states.amax(0),
    "mean_tokens": lambda hidden_states: hidden_states.mean(0),
    "mean_sqrt_len_tokens": lambda hidden_states: hidden_states.sum(0) / len(hidden_states) ** 0.5,
    "lasttoken": lambda hidden_states: hidden_states[-1],
}
SUPPORTED_MODULES = {"Transformer", "Pooling", "Normalize"}

# A sequence shares a forward pass with a shorter one if it is at most this factor and this many tokens longer.
BUCKET_LENGTH_FACTOR = 1.25
BUCKET_EXTRA_TOKENS = 4


@dataclass(frozen=True)
class FinishedStep:
    """Takes the place of an `InFlightStep`, since an embedding step is done when `launch` returns."""

    result: StepResult

    def done(self) -> bool:
        return True

    def wait_result(self) -> StepResult:
        return self.result


@dataclass(frozen=True)
class PoolingConfig:
    poolers: list[Pooler]
    normalize: bool


class EmbeddingRunner:
    """Computes every sequence whole, in the step that adds it, and keeps no cache."""

    def __init__(self, files: ModelFiles, device: Device, dtype: str, trust_remote_code: bool) -> None:
        from transformers import AutoModel  # a worker that generates text never pays for this import
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._torch_device = device.place
        self._pooling = _read_pooling_config(files)
        if trust_remote_code:
            files.fetch_code("AutoModel")
        files.weight_files()  # downloads the weights into the folder
        try:
            model = AutoModel.from_pretrained(
                files.folder, dtype=dtype, trust_remote_code=trust_remote_code, use_safetensors=True
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            cause = " ".join(str(error).split())
            raise FatalError(f"cannot load {files.source}: {cause}") from None
        self._model = model.to(device.place).eval()

    def launch(self, step: Step) -> FinishedStep:
        embeddings = {}
        for bucket in _bucket_by_length(step.new_sequences):
            for sequence, hidden_states in zip(bucket, self._encode(bucket), strict=True):
                embeddings[sequence.sequence_id] = self._pool(hidden_states[: len(sequence.token_ids)])
        result = StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[], embeddings=embeddings)
        return FinishedStep(result)

    def _encode(self, sequences: list[NewSequence]) -> Tensor:
        """The hidden states, [num_seqs, max_seq_len, hidden_size], padded at the end."""
        token_ids = [torch.tensor(sequence.token_ids) for sequence in sequences]
        masks = [torch.ones_like(row) for row in token_ids]
        output = self._model(
            input_ids=pad_sequence(token_ids, batch_first=True).to(self._torch_device),
            attention_mask=pad_sequence(masks, batch_first=True).to(self._torch_device),
        )
        hidden_states: Tensor = output.last_hidden_state
        return hidden_states.float()

    def _pool(self, hidden_states: Tensor) -> list[float]:
        embedding = torch.cat([pooler(hidden_states) for pooler in self._pooling.poolers])
        if self._pooling.normalize:
            embedding = F.normalize(embedding, dim=0)
        return embedding.tolist()


def _bucket_by_length(sequences: list[NewSequence]) -> Iterator[list[NewSequence]]:
    """Buckets of similar length, so that little of a forward pass is padding."""
    remaining = sorted(sequences, key=lambda sequence: len(sequence.token_ids))
    while remaining:
        max_len = BUCKET_LENGTH_FACTOR * len(remaining[0].token_ids) + BUCKET_EXTRA_TOKENS
        bucket = [sequence for sequence in remaining if len(sequence.token_ids) <= max_len]
        remaining = remaining[len(bucket) :]
        yield bucket


def _read_pooling_config(files: ModelFiles) -> PoolingConfig:
    try:
        modules = json.loads((files.folder / "modules.json").read_bytes())
        paths_by_class = {module["type"].rpartition(".")[2]: module["path"] for module in modules}
        config = files.json(f"{paths_by_class['Pooling']}/config.json")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FatalError(f"the modules.json of {files.source} is broken, or names no Pooling") from None

    enabled = [key for key, value in config.items() if key.startswith("pooling_mode") and value]
    modes = {key.removeprefix("pooling_mode_") for key in enabled} or {"none"}
    unsupported = (paths_by_class.keys() - SUPPORTED_MODULES) | (modes - POOLERS.keys())
    if unsupported:
        raise FatalError(f"{files.source} has the module or pooling {min(unsupported)}, which is not supported")
    poolers = [pooler for mode, pooler in POOLERS.items() if mode in modes]
    return PoolingConfig(poolers, normalize="Normalize" in paths_by_class)
