"""The vision tower on the meta device: transformers' own modules, which launch the backend's kernels."""

import math
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_any_only, tree_map_only

from tokenbus_worker.vision.tower import VisionTower
from tokenbus_worker.weights.checkpoint import RandomCheckpoint


@contextmanager
def tower_on_meta():
    """The tower runs between steps and may wait for the device, so the sync check leaves it out."""

    def open_checkpoint(weight_files, dtype, *_):
        return RandomCheckpoint(dtype, torch.device("meta"))

    with (
        mock.patch("tokenbus_worker.startup.vision.SafetensorsCheckpoint", open_checkpoint),
        mock.patch("tokenbus_worker.vision.slices.SLICE_SECONDS", math.inf),  # A pause would leave the check off.
        mock.patch.object(VisionTower, "encode", _encode),
    ):
        yield


def _encode(tower, inputs):
    """Only the pixels go to the device, since transformers reads the values of the other inputs."""
    with torch._C.DisableTorchFunction(), _HostOperandsToMeta():
        output = tower._encode(tower._model, inputs | {"pixel_values": inputs["pixel_values"].to("meta")})
    return torch.zeros(output.shape, dtype=tower._dtype)


class _HostOperandsToMeta(TorchDispatchMode):
    """What transformers computes from those inputs goes to the device where it meets the activations."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if tree_any_only(torch.Tensor, lambda tensor: tensor.is_meta, args):
            args = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), args)
        return func(*args, **kwargs or {})
