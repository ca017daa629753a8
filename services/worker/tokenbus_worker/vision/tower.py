"""The vision encoder of each family: transformers' image processor and modules, with the language model left out."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from PIL import Image
from torch import Tensor

from tokenbus_common.images.config import VisionConfig, VisionFamily
from tokenbus_common.images.processor import load_image_processor
from tokenbus_common.model.tensor_names import VISION_MODULES
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models.transformers_fallback.skeleton import parameters_on_meta
from tokenbus_worker.vision.slices import Slicer
from tokenbus_worker.vision.tower_patcher import ATTENTION_NAME, patch_tower

Inputs = dict[str, Tensor]  # what the image processor gives for one image


class VisionTower:
    """Every rank holds all of it, and encodes one image at a time, so an image's bits depend on nothing else."""

    def __init__(self, vision: VisionConfig, folder: Path, max_image_tokens: int | None, loader: WeightLoader) -> None:
        self.slicer = Slicer(loader.device)
        self._encode = ENCODERS[vision.family]
        self._place = loader.device.place
        self._dtype = loader.backend.dtype
        self._processor = load_image_processor(getattr(transformers, vision.processor_class), vision, max_image_tokens)
        config = transformers.AutoConfig.from_pretrained(folder)
        with parameters_on_meta():
            self._model = transformers.AutoModel.from_config(config, dtype=self._dtype, attn_implementation="eager")
        for name, _ in list(self._model.named_children()):
            if name not in VISION_MODULES:
                delattr(self._model, name)
        for module in self._model.eval().modules():
            if hasattr(module, "config"):
                module.config._attn_implementation = ATTENTION_NAME
        patch_tower(self._model, loader, self.slicer)

    def preprocess(self, image: Image.Image) -> Inputs:
        """Any thread may call this."""
        arrays = self._processor(images=[image], return_tensors="np", input_data_format="channels_first")
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def encode(self, inputs: Inputs) -> Tensor:
        """[num_tokens, 1 + the decoder layers with an input of their own, hidden_size], in the host's memory."""
        on_device = {name: tensor.to(self._place) for name, tensor in inputs.items()}
        return self._encode(self._model, on_device).to("cpu", self._dtype, copy=True)


def _encode_smolvlm(model: Any, inputs: Inputs) -> Tensor:
    """Tile by tile, since one tile's activations stay in a CPU's caches."""
    outputs = [
        model.get_image_features(tile).pooler_output[0].clone() for tile in inputs["pixel_values"].split(1, dim=1)
    ]
    return torch.cat(outputs)[:, None]


def _encode_gemma3(model: Any, inputs: Inputs) -> Tensor:
    features: Tensor = model.get_image_features(inputs["pixel_values"].to(model.dtype)).pooler_output[0]
    return features[:, None]


def _encode_gemma4(model: Any, inputs: Inputs) -> Tensor:
    output = model.get_image_features(inputs["pixel_values"], inputs["image_position_ids"])
    features: Tensor = output.pooler_output[0]
    return features[:, None]


def _encode_qwen3_vl(model: Any, inputs: Inputs) -> Tensor:
    output = model.get_image_features(inputs["pixel_values"], inputs["image_grid_thw"], return_dict=True)
    layer_inputs = [by_image[0] for by_image in getattr(output, "deepstack_features", None) or []]
    return torch.stack([output.pooler_output[0], *layer_inputs], dim=1)


ENCODERS: dict[VisionFamily, Callable[[Any, Inputs], Tensor]] = {
    "smolvlm": _encode_smolvlm,
    "gemma3": _encode_gemma3,
    "gemma4": _encode_gemma4,
    "qwen3_vl": _encode_qwen3_vl,
}
