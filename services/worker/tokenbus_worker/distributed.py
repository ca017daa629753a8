"""The ranks of one model copy: how they share the work out, meet, and combine their results."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from tokenbus_common.bus.address import is_loopback
from tokenbus_common.bus.connection import ConnectionLostError
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import RankSettings


def share(count: int, part: int, parts: int) -> range:
    """That part of `count` things. The parts differ in size by one at most."""
    return range(count * part // parts, count * (part + 1) // parts)


class ParallelGroup:
    """Until the ranks have met, a collective gives a result of the right shape, which lets each warm up alone."""

    def __init__(self, settings: RankSettings, collectives: str) -> None:
        self.rank, self.world_size = settings.rank, settings.world_size
        self.capturable = self.world_size == 1 or collectives != "gloo"
        self._settings, self._collectives, self._met = settings, collectives, False
        local = is_loopback(settings.master_addr)
        place = f"{socket.gethostname() if local else settings.master_addr}:{settings.master_port}"
        self.name = place if self.world_size > 1 else f"{socket.gethostname()}/{os.getpid()}-{os.urandom(2).hex()}"
        if self.world_size > 1 and local:  # else gloo listens on the host's outer address
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        self._host = self._host_store() if self.world_size > 1 and self.rank == 0 else None

    def _host_store(self) -> dist.TCPStore:
        """Rank 0 keeps the store open through all meetings, and on --master-addr alone."""
        address = self._settings.master_addr, self._settings.master_port
        try:
            listener = socket.create_server(address)
        except OSError as error:
            raise FatalError(f"rank 0 cannot listen on {address[0]}:{address[1]}: {error.strerror}") from None
        return dist.TCPStore(*address, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())

    def shard_range(self, count: int) -> range:
        return share(count, self.rank, self.world_size)

    def shard_heads(self, queries: int, kv: int) -> tuple[range, range]:
        """This rank's query heads and KV heads. Where ranks outnumber KV heads, several hold a copy of one."""
        group = queries // kv
        if self.world_size <= kv:
            own = self.shard_range(kv)
            return range(own.start * group, own.stop * group), own
        if self.world_size > queries:
            raise FatalError(f"a model with {queries} attention heads cannot be split over {self.world_size} ranks")
        head = next(head for head in range(kv) if self.rank in share(self.world_size, head, kv))
        holders = share(self.world_size, head, kv)
        own = share(group, self.rank - holders.start, len(holders))
        return range(head * group + own.start, head * group + own.stop), range(head, head + 1)

    def init(self, meeting: str, seconds: float) -> None:
        """After that many seconds, waiting for another rank fails: here, and in every collective."""
        if self.world_size > 1:
            timeout = timedelta(seconds=seconds)
            with _rank_may_be_lost():
                address = self._settings.master_addr, self._settings.master_port
                store = dist.PrefixStore(meeting, dist.TCPStore(*address, timeout=timeout))
                dist.init_process_group(
                    self._collectives, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout
                )
            self._met = True

    def destroy(self) -> None:
        if self._met:
            self._met = False
            with suppress(RuntimeError):
                dist.group.WORLD.abort()  # type: ignore[union-attr]  # a plain destroy may wait for the lost rank
            dist.destroy_process_group()

    def all_reduce(self, x: Tensor) -> Tensor:
        if not self._met:
            return x
        if self._collectives == "gloo":  # its ring adds in an order that depends on a row's place in the batch
            first, *others = self._gather(x)
            return sum(others, first)
        with _rank_may_be_lost():
            dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        """Each rank has its share of `width` columns, and gets them all."""
        if self.world_size == 1:
            return x
        parts = self._gather(F.pad(x, (0, -(-width // self.world_size) - x.shape[1])))
        return torch.cat(
            [part[:, : len(share(width, rank, self.world_size))] for rank, part in enumerate(parts)], dim=1
        )

    def broadcast(self, x: Tensor) -> None:
        """Take rank 0's values: unlike hardware may sample unlike tokens from the same logits."""
        if self._met:
            with _rank_may_be_lost():
                dist.broadcast(x, 0)

    def _gather(self, x: Tensor) -> list[Tensor]:
        if not self._met:
            return [x] * self.world_size
        parts = list(x.new_empty(self.world_size, *x.shape))
        with _rank_may_be_lost():
            dist.all_gather(parts, x.contiguous())
        return parts


@contextmanager
def _rank_may_be_lost() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo raises nothing narrower
        raise ConnectionLostError(f"another rank did not answer: {str(error).splitlines()[0]}") from None
