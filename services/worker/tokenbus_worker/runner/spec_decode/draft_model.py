"""Drafting with a smaller model. Its KV lies in the same blocks, so caching, swapping and recovery cover it too."""

from dataclasses import dataclass

import numpy as np
import torch

from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.runner.spec_decode.decoder import DraftRequest, share_rows
from tokenbus_worker.sampling.sampler import Sampler


@dataclass(frozen=True)
class DraftModel:
    graphs: GraphRunner
    sampler: Sampler  # with the same random numbers, like distributions mostly give the same token
    vocabulary: int  # of the served model; either may be padded further than the other

    def __call__(self, wishes: list[DraftRequest], rows: int) -> list[list[int]]:
        counts = np.array(share_rows([wish.most for wish in wishes], rows))
        slots, lengths = np.array([(wish.slot, len(wish.tokens)) for wish in wishes]).T
        owners, tokens = [], []
        for depth in range(counts.max()):
            going = np.flatnonzero(counts > depth)
            positions = lengths[going] + depth
            logits = self.graphs.model.logits(self.graphs.run(slots[going], positions - 1, np.ones_like(going)))
            if missing := self.vocabulary - logits.shape[1]:
                logits = torch.nn.functional.pad(logits, (0, missing), value=-torch.inf)
            owners += going.tolist()
            tokens.append(self.sampler.draw(logits, slots[going], positions))
        drafts: list[list[int]] = [[] for _ in wishes]
        for owner, token in zip(owners, torch.cat(tokens).tolist(), strict=True):
            drafts[owner].append(token)
        return drafts
