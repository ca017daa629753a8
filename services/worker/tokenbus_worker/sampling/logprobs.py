"""Log-probabilities of chosen tokens and of the likeliest ones, on their way to the host."""

import torch
from torch import Tensor

from tokenbus_common.protocol.records import Logprobs
from tokenbus_worker.devices.interface import Device

LOWEST = -9999.0  # stands for minus infinity, which JSON lacks


class Scores:
    def __init__(self, logprobs: Tensor, chosen: Tensor, tops: list[int], device: Device) -> None:
        """`logprobs` is [rows, vocabulary], and `tops` says how many of the likeliest each row wants."""
        self._tops, self._width = tops, min(max(tops), logprobs.shape[1])
        top = logprobs.topk(self._width)
        values = torch.cat([logprobs.gather(1, chosen[:, None].long()), top.values], dim=1)
        self._values = device.download(values.nan_to_num(LOWEST, neginf=LOWEST).flatten())
        self._tokens = device.download(top.indices.flatten())

    def wait(self) -> list[Logprobs]:
        values, tokens, width = self._values.wait(), self._tokens.wait(), self._width
        return [
            Logprobs(
                logprob=values[row * (width + 1)],
                top_token_ids=tokens[row * width : (row + 1) * width][:top],
                top_logprobs=values[row * (width + 1) + 1 : (row + 1) * (width + 1)][:top],
            )
            for row, top in enumerate(self._tops)
        ]
