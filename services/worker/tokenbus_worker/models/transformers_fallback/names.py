"""The names under which a checkpoint stores a borrowed model's tensors."""

from collections import defaultdict
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from tokenbus_common.errors import FatalError
from tokenbus_worker.weights.checkpoint import Checkpoint


class Names:
    def __init__(self, model: Any, checkpoint: Checkpoint) -> None:
        self._checkpoint, self._prefix = checkpoint, f"{model.base_model_prefix}."
        undone = [each.reverse_transform() for each in reversed(get_model_conversion_mapping(model, add_legacy=False))]
        self._converters = [each for each in undone if isinstance(each, WeightConverter)]
        self._renamings = [each for each in undone if not isinstance(each, WeightConverter)]
        groups: dict[int, list[str]] = defaultdict(list)
        for name, tensor in model.state_dict(keep_vars=True).items():
            groups[id(tensor)].append(name)
        self.tied = {name: group for group in groups.values() for name in group}  # each with itself too

    def find(self, name: str) -> str | None:
        """As the model's makers publish it or as transformers has it, and perhaps from a checkpoint of the body."""
        published = name
        for renaming in self._renamings:
            published, _ = renaming.rename_source_key(published)
        spellings = published, name, published.removeprefix(self._prefix), name.removeprefix(self._prefix)
        return next(filter(self._checkpoint.has, spellings), None)

    def stored(self, name: str) -> str:
        """Its own tensor, or else one that it is tied to. Random weights are under any name."""
        if any(converter.rename_source_key(name)[1] for converter in self._converters):
            raise FatalError(f"transformers makes {name} by converting other tensors")
        return next(filter(None, map(self.find, [name, *self.tied[name]])), self.tied[name][0])
