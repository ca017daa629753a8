"""Mapping the names of a transformers model's tensors to the names under which the checkpoint stores them."""

from collections import defaultdict
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.checkpoint import Checkpoint


class CheckpointNames:
    def __init__(self, hf_model: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._base_model_prefix = f"{hf_model.base_model_prefix}."
        # transformers renames and converts tensors as it loads them. The reverse transforms give the stored names.
        load_transforms = get_model_conversion_mapping(hf_model, add_legacy=False)
        transforms = [transform.reverse_transform() for transform in reversed(load_transforms)]
        self._converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        self._renamings = [transform for transform in transforms if not isinstance(transform, WeightConverter)]
        self.tied_names = _group_tied_names(hf_model)

    def find(self, name: str) -> str | None:
        """The stored name of a tensor, or None if the checkpoint lacks the tensor.

        A checkpoint has the names that the model's authors published, or those of transformers. A checkpoint of the
        base model alone has either kind without the base model's prefix.
        """
        published_name = name
        for renaming in self._renamings:
            published_name, _ = renaming.rename_source_key(published_name)
        candidates = (
            published_name,
            name,
            published_name.removeprefix(self._base_model_prefix),
            name.removeprefix(self._base_model_prefix),
        )
        return next(filter(self._checkpoint.has, candidates), None)

    def resolve(self, name: str) -> str:
        """The name under which to read a tensor: its stored name, or that of a tensor which is tied to it."""
        for converter in self._converters:
            _, matched_pattern = converter.rename_source_key(name)
            if matched_pattern:
                raise FatalError(f"transformers makes {name} by converting other tensors")
        for candidate in [name, *self.tied_names[name]]:
            if stored_name := self.find(candidate):
                return stored_name
        return self.tied_names[name][0]  # A random checkpoint stores nothing, and gives a tensor for any name.


def _group_tied_names(hf_model: Any) -> dict[str, list[str]]:
    """For every name in the state dict, all names of the same tensor, that name included."""
    state_dict = hf_model.state_dict(keep_vars=True)
    names_by_tensor_id: dict[int, list[str]] = defaultdict(list)
    for name, tensor in state_dict.items():
        names_by_tensor_id[id(tensor)].append(name)
    return {name: names_by_tensor_id[id(tensor)] for name, tensor in state_dict.items()}
