"""Running a sentence-transformers model: transformers' own encoder, then the pooling that the model's files name."""

import json
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tokenbus_common.errors import FatalError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.steps import Step, StepResult
from tokenbus_worker.devices.interface import Device

POOLINGS: dict[str, Callable[[Tensor], Tensor]] = {  # of [token, width], in the order in which they are joined
    "cls_token": lambda states: states[0],
    "max_tokens": lambda states: states.amax(0),
    "mean_tokens": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "lasttoken": lambda states: states[-1],
}
BATCH_TOKENS = 2048  # the least budget that is worth a step


@dataclass(frozen=True)
class Embedded:
    result: StepResult

    def done(self) -> bool:
        return True

    def wait_result(self) -> StepResult:
        return self.result


class Embedder:
    """Each sequence is whole in the step in which it joins, and keeps no state."""

    def __init__(self, files: ModelFiles, device: Device, dtype: str, trust_remote_code: bool) -> None:
        from transformers import AutoModel  # a worker for text never pays for this import
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
        self._place = device.place
        self._poolings, self._normalizes = _read_modules(files)
        if trust_remote_code:
            files.fetch_code("AutoModel")
        files.weight_files()
        try:
            model = AutoModel.from_pretrained(
                files.folder, dtype=dtype, trust_remote_code=trust_remote_code, use_safetensors=True
            )
        except Exception as error:  # transformers passes on whatever its parsers raise
            raise FatalError(f"cannot load {files.source}: {' '.join(str(error).split())}") from None
        self._model = model.to(device.place).eval()

    def launch(self, step: Step) -> Embedded:
        vectors, joins = {}, sorted(step.new_sequences, key=lambda join: len(join.token_ids))
        while joins:  # in runs of like length, so that little is padding
            count = sum(len(join.token_ids) <= 1.25 * len(joins[0].token_ids) + 4 for join in joins)
            run, joins = joins[:count], joins[count:]
            rows = [torch.tensor(join.token_ids) for join in run]
            tokens, mask = (pad_sequence(each, True).to(self._place) for each in (rows, [*map(torch.ones_like, rows)]))
            states = self._model(input_ids=tokens, attention_mask=mask).last_hidden_state.float()
            for join, own in zip(run, states, strict=True):
                vector = torch.cat([pool(own[: len(join.token_ids)]) for pool in self._poolings])
                vectors[join.sequence_id] = (F.normalize(vector, dim=0) if self._normalizes else vector).tolist()
        return Embedded(
            StepResult(number=step.number, sequence_ids=[], token_ids=[], stopped_ids=[], embeddings=vectors)
        )


def _read_modules(files: ModelFiles) -> tuple[list[Callable[[Tensor], Tensor]], bool]:
    try:
        listed = json.loads((files.folder / "modules.json").read_bytes())
        modules = {module["type"].rpartition(".")[2]: module["path"] for module in listed}
        pooling = files.json(f"{modules['Pooling']}/config.json")
    except (ValueError, LookupError, TypeError, AttributeError):
        raise FatalError(f"the modules.json of {files.source} is broken, or names no Pooling") from None
    modes = [
        name.removeprefix("pooling_mode_") for name, on in pooling.items() if name.startswith("pooling_mode") and on
    ]
    if unknown := (set(modules) - {"Transformer", "Pooling", "Normalize"}) | (set(modes or ["none"]) - set(POOLINGS)):
        raise FatalError(f"{files.source} has the module or pooling {min(unknown)}, which is not supported")
    return [pool for name, pool in POOLINGS.items() if name in modes], "Normalize" in modules
