"""Drafting with a smaller model.

The draft model's KV cache uses the target model's block tables, so prefix caching, CPU offload and recovery cover both.
"""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tokenbus_worker.backends.batch import Ints
from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.runner.spec_decode.drafter import DraftRequest, split_token_budget
from tokenbus_worker.sampling.sampler import Sampler


@dataclass(frozen=True)
class DraftModel:
    graph_runner: GraphRunner
    sampler: Sampler  # the target model's: with the same random numbers, similar distributions mostly give one token
    target_vocab_size: int

    def __call__(self, requests: list[DraftRequest], token_budget: int) -> list[list[int]]:
        draft_lens = np.array(split_token_budget([request.max_tokens for request in requests], token_budget))
        slots, context_lens = np.array([(request.slot, len(request.context)) for request in requests]).T
        token_ids = torch.cat(self.write_drafts(slots, context_lens, draft_lens)).tolist()
        _, request_indices = np.nonzero(np.arange(draft_lens.max())[:, None] < draft_lens)  # for every sampled token
        drafts: list[list[int]] = [[] for _ in requests]
        for index, token_id in zip(request_indices.tolist(), token_ids, strict=True):
            drafts[index].append(token_id)
        return drafts

    def write_drafts(self, slots: Ints, context_lens: Ints, draft_lens: Ints) -> list[Tensor]:
        """As in `DeviceDrafter`. Returns for each depth the tokens of the drafts that reach it."""
        token_ids = []
        for depth in range(draft_lens.max()):
            active = np.flatnonzero(draft_lens > depth)
            token_ids.append(self._decode(slots[active], positions=context_lens[active] + depth))
        return token_ids

    def _decode(self, slots: Ints, positions: Ints) -> Tensor:
        """Sample the tokens at these positions of these slots."""
        hidden_states = self.graph_runner.forward(slots, positions - 1, query_lens=np.ones_like(slots))
        logits = self.graph_runner.model.logits(hidden_states)
        # Either model may pad its vocabulary further than the other. Negative padding cuts the surplus off.
        padding = self.target_vocab_size - logits.shape[1]
        if padding:
            logits = F.pad(logits, (0, padding), value=-torch.inf)
        return self.sampler.sample_into_slots(logits, slots, positions)
