"""Tiny random models that see, saved by transformers with their image processors."""

import copy
import io
import json

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image

from tests.models import FAMILY_SETTINGS, TINY

IMAGE, OPENER, CLOSER = "<image>", "<start>", "<end>"
SMOLVLM_TOKENS = ["<fake_token_around_image>", "<global-img>"]
SMOLVLM_TOKENS += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
IMAGE_ID, OPENER_ID, CLOSER_ID = 256, 257, 258
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
SIGLIP = {**VISION, "image_size": 32, "patch_size": 4, "initializer_range": 0.15}
QWEN_VISION = {
    "depth": 3,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_heads": 2,
    "patch_size": 4,
    "out_hidden_size": TINY["hidden_size"],
    "num_position_embeddings": 36,
    "initializer_range": 0.15,
}
QWEN_IDS = {"image_token_id": IMAGE_ID, "vision_start_token_id": OPENER_ID, "vision_end_token_id": CLOSER_ID}
QWEN_PROCESSOR = {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 3000}}
QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e3, "mrope_interleaved": True}
QWEN_3_5_ROPE = {**QWEN_ROPE, "partial_rotary_factor": 0.5, "mrope_section": [2, 2, 2]}
SMOLVLM = {
    "text": {"model_type": "llama", "pad_token_id": 0},
    "config": {"vision_config": SIGLIP, "image_token_id": IMAGE_ID, "scale_factor": 2, "pad_token_id": 0},
    "processor": {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}},
    "marker": IMAGE,
}


def _qwen(text, **vision):
    config = {"vision_config": QWEN_VISION | vision, **QWEN_IDS}
    return {"text": text, "config": config, "processor": QWEN_PROCESSOR, "marker": OPENER + IMAGE + CLOSER}


# By model type: the text model's settings, the others, the image processor's, and what the template writes.
VISION_MODELS = {
    "idefics3": SMOLVLM,
    "smolvlm": SMOLVLM,
    "gemma3": {
        "text": {**FAMILY_SETTINGS["gemma3_text"], "final_logit_softcapping": None},
        "config": {
            "vision_config": {**SIGLIP, "vision_use_head": False},
            "mm_tokens_per_image": 16,
            "image_token_index": IMAGE_ID,
            "boi_token_index": OPENER_ID,
            "eoi_token_index": CLOSER_ID,
        },
        "processor": {"size": {"height": 32, "width": 32}},
        "marker": OPENER,
    },
    "gemma4": {
        "text": {**FAMILY_SETTINGS["gemma4_text"], "use_bidirectional_attention": "vision"},
        "config": {
            "vision_config": {
                **VISION,
                "num_key_value_heads": 1,
                "head_dim": 16,
                "patch_size": 4,
                "position_embedding_size": 256,
                "use_clipped_linears": True,
                "standardize": True,
                "initializer_range": 0.15,
            },
            "image_token_id": IMAGE_ID,
            "boi_token_id": OPENER_ID,
            "eoi_token_id": CLOSER_ID,
        },
        "processor": {"patch_size": 4, "max_soft_tokens": 70},
        "marker": IMAGE,
    },
    "qwen3_vl": _qwen(
        {"num_hidden_layers": 3, "rope_parameters": {**QWEN_ROPE, "mrope_section": [6, 3, 3]}},
        deepstack_visual_indexes=[0, 1],
    ),
    "qwen3_5": _qwen({**FAMILY_SETTINGS["qwen3_5_text"], "rope_parameters": QWEN_3_5_ROPE}),
    "qwen3_5_moe": _qwen({**FAMILY_SETTINGS["qwen3_5_moe_text"], "rope_parameters": QWEN_3_5_ROPE}),
}
PROCESSOR_NAMES = {"idefics3": "Idefics3", "smolvlm": "SmolVLM", "gemma3": "Gemma3", "gemma4": "Gemma4"}
# Like SmolVLM's first template, this one shows only lists of parts.
TEMPLATE = (
    "{% for message in messages %}[{{ message.role }}]{% for part in message.content %}"
    "{% if part.type == 'image' %}MARKER{% else %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}[assistant]"
)


def image_processor(model_type):
    name = f"{PROCESSOR_NAMES.get(model_type, 'Qwen2VL')}ImageProcessorPil"
    return getattr(transformers, name)(**copy.deepcopy(VISION_MODELS[model_type]["processor"]))


def save_vision_model(folder, model_type):
    """Returns transformers' model, in fp32."""
    torch.manual_seed(0)
    entry = copy.deepcopy(VISION_MODELS[model_type])
    config = transformers.AutoConfig.for_model(model_type, text_config=TINY | entry["text"], **entry["config"])
    model = transformers.AutoModelForImageTextToText.from_config(config).requires_grad_(False).eval()
    for name, tensor in model.state_dict().items():
        if tensor.dim() == 1 or "input_projection" in name:  # The initial ones and zeros would hide a missing step.
            tensor += torch.randn_like(tensor) / 4
        if name.endswith(("put_min", "put_max")):
            tensor.fill_(-1.5 if name.endswith("min") else 1.5)
    model.save_pretrained(folder)
    image_processor(model_type).save_pretrained(folder)

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({each: index for index, each in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens([IMAGE, OPENER, CLOSER, *SMOLVLM_TOKENS])
    tokenizer.add_special_tokens([f"<{index}>" for index in range(tokenizer.get_vocab_size(), TINY["vocab_size"])])
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    template = TEMPLATE.replace("MARKER", entry["marker"])
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    return model


def random_picture(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype=np.uint8))


def file_of(picture, file_format="PNG", **options):
    picture.save(file := io.BytesIO(), file_format, **options)
    return file.getvalue()
