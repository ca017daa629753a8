"""Gathering logprobs on the device, and bringing them to the host."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.protocol.records import Logprobs
from tokenbus_worker.devices.interface import Device

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
ROW_ALIGNMENT = 4  # 16 bytes of fp32


def log_softmax(logits: Tensor) -> Tensor:
    """A GPU sums a row in an order that depends on the row's alignment, so there every row is given the same."""
    vocab_size = logits.shape[1]
    padding = -vocab_size % ROW_ALIGNMENT
    if logits.is_cpu or not padding:
        return logits.log_softmax(1)
    return F.pad(logits, (0, padding), value=-torch.inf).log_softmax(1)[:, :vocab_size]


class PendingLogprobs:
    """The logprob of one token for every row, and the row's top logprobs, on their way to the host."""

    def __init__(self, logprobs: Tensor, token_ids: Tensor, num_top_logprobs: list[int], device: Device) -> None:
        """`logprobs` is [num_rows, vocab_size]. `token_ids` and `num_top_logprobs` have an entry for every row."""
        self._num_top_logprobs = num_top_logprobs
        self._k = min(max(num_top_logprobs), logprobs.shape[1])
        top = logprobs.topk(self._k)
        token_logprobs = logprobs.gather(1, token_ids[:, None].long())
        values = torch.cat([token_logprobs, top.values], dim=1)  # [num_rows, 1 + k]
        self._values = device.download(values.nan_to_num(MIN_LOGPROB, neginf=MIN_LOGPROB).flatten())
        self._top_token_ids = device.download(top.indices.flatten())

    def wait(self) -> list[Logprobs]:
        values = self._values.wait()
        top_token_ids = self._top_token_ids.wait()
        k = self._k
        return [
            Logprobs(
                logprob=values[row * (1 + k)],
                top_token_ids=top_token_ids[row * k : (row + 1) * k][:num_top],
                top_logprobs=values[row * (1 + k) + 1 : (row + 1) * (1 + k)][:num_top],
            )
            for row, num_top in enumerate(self._num_top_logprobs)
        ]
