"""Loading a model's vision encoder beside its language model."""

from dataclasses import replace

from torch import Tensor

from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.model.tensor_names import is_vision_tensor
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_worker.models.llama import LlamaConfig
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.builder import ModelBuilder
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.weight_loader import open_weight_loader
from tokenbus_worker.vision.encoder import ImageEncoder
from tokenbus_worker.vision.mrope import MRope
from tokenbus_worker.vision.prompt_images import PromptImages
from tokenbus_worker.weights.checkpoint import SafetensorsCheckpoint

LARGEST_IMAGE_SIDE = 4096  # In pixels. Every processor scales this to its largest size.


def add_vision(
    runner: ModelRunner, builder: ModelBuilder, model: ModelInfo, context: WorkerContext
) -> ImageEncoder | None:
    """None if the checkpoint has no usable vision encoder. The model then serves text, as it would without one."""
    from tokenbus_worker.vision.tower import VisionTower  # Importing transformers' models takes seconds.

    files = builder.files
    config = builder.config
    vision = files.required_vision_config()
    try:
        if not isinstance(config, LlamaConfig):
            raise FatalError("its language model runs on transformers' code")
        dtype = builder.loader.checkpoint.dtype  # The tower's outputs join the text model's activations.
        checkpoint = SafetensorsCheckpoint(files.weight_files(), dtype, config.quantization_config, is_vision_tensor)
        loader = replace(open_weight_loader(checkpoint, model, context), quantize=None)
        encoder = ImageEncoder(VisionTower(vision, files.folder, model.max_image_tokens, loader))
    except Exception as error:  # transformers refuses a config with errors of many types.
        log.warning("the vision encoder cannot be loaded, so images are refused", cause=repr(error))
        return None
    mrope = None
    if vision.family == "qwen3_vl":
        mrope = MRope.of(vision, config.rope_parameters.rotary_dim(config.head_dim), context.device)
    runner.images = PromptImages(vision, mrope, encoder.outputs, runner.slot_table, context.device)
    return encoder


def encode_blank_image(encoder: ImageEncoder, side: int) -> Tensor:
    """A square of `side` pixels, for the warm-up and the memory profile."""
    from PIL import Image

    return encoder.tower.encode(encoder.tower.preprocess(Image.new("RGB", (side, side))))
