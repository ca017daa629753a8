"""Tensor parallelism: how the ranks of one group shard their work, rendezvous, and run collectives."""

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
from tokenbus_worker.arithmetic import cdiv

MAX_FAILED_RENDEZVOUS = 5  # in a row; a rank that is lost in one of them hardly explains so many
NCCL_RESERVED_BYTES = 1 << 30  # for NCCL's buffers, which do not exist until after the memory profile
# By default torch ends a process whose collective has timed out, and its weights would have to be loaded again.
# The worker has a deadline of its own (see `Device.wait_timeout`), after which it aborts the group and joins again.
NCCL_ENVIRONMENT = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "TORCH_NCCL_ENABLE_MONITORING": "0"}


class ParallelGroup:
    """This rank's view of its group.

    Before `init`, a collective communicates nothing and returns a result of the right shape, so a rank warms up alone.
    """

    def __init__(self, settings: RankSettings, collectives: str, is_deterministic: bool = False) -> None:
        """`collectives` is the torch.distributed backend."""
        self.rank = settings.rank
        self.world_size = settings.world_size
        self.name = group_name(settings)
        self.capturable = self.world_size == 1 or collectives != "gloo"  # whether a graph can hold the collectives
        self.reserved_bytes = NCCL_RESERVED_BYTES if self.world_size > 1 and collectives == "nccl" else 0
        # A ring adds in an order that depends on a row's index in the batch. Two terms have one sum in either order.
        self._sums_in_rank_order = collectives == "gloo" or (is_deterministic and self.world_size > 2)
        self._num_failed_rendezvous = 0
        self._master_addr = settings.master_addr
        self._master_port = settings.master_port
        self._dist_backend = collectives
        self._is_initialized = False
        self._store_server: dist.TCPStore | None = None
        if self.world_size == 1:
            return
        if is_loopback(settings.master_addr):  # gloo would listen on the host's outer address
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        if collectives == "nccl":
            for name, value in NCCL_ENVIRONMENT.items():
                os.environ.setdefault(name, value)
        if self.rank == 0:
            self._store_server = self._start_store_server()

    def shard_range(self, size: int) -> range:
        """This rank's part of a dimension."""
        return _shard(size, index=self.rank, num_shards=self.world_size)

    def shard_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """This rank's query heads and KV heads. Where ranks outnumber KV heads, a KV head is replicated."""
        queries_per_kv = num_heads // num_kv_heads
        if self.world_size <= num_kv_heads:
            kv_heads = self.shard_range(num_kv_heads)
            return range(kv_heads.start * queries_per_kv, kv_heads.stop * queries_per_kv), kv_heads
        if self.world_size > num_heads:
            raise FatalError(f"a model with {num_heads} attention heads cannot be split over {self.world_size} ranks")

        ranks_by_kv_head = [
            _shard(self.world_size, index=head, num_shards=num_kv_heads) for head in range(num_kv_heads)
        ]
        kv_head = next(head for head, ranks in enumerate(ranks_by_kv_head) if self.rank in ranks)
        replicas = ranks_by_kv_head[kv_head]
        queries = _shard(queries_per_kv, index=self.rank - replicas.start, num_shards=len(replicas))
        first_head = kv_head * queries_per_kv
        return range(first_head + queries.start, first_head + queries.stop), range(kv_head, kv_head + 1)

    def init(self, rendezvous_id: str, timeout_seconds: float, place: torch.device) -> None:
        """Rendezvous with the other ranks. The timeout holds here and in every later collective."""
        if self.world_size == 1:
            return
        try:
            self._connect(rendezvous_id, timedelta(seconds=timeout_seconds), place)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            cause = " ".join(str(error).split())  # NCCL's last line has the cause
            self._num_failed_rendezvous += 1
            if self._num_failed_rendezvous >= MAX_FAILED_RENDEZVOUS:
                raise FatalError(
                    f"the ranks failed to connect {MAX_FAILED_RENDEZVOUS} times in a row: {cause}"
                ) from None
            raise ConnectionLostError(f"the ranks failed to connect: {cause}") from None
        self._num_failed_rendezvous = 0

    def _connect(self, rendezvous_id: str, timeout: timedelta, place: torch.device) -> None:
        store = dist.TCPStore(self._master_addr, self._master_port, timeout=timeout)
        dist.init_process_group(
            self._dist_backend,
            store=dist.PrefixStore(rendezvous_id, store),
            rank=self.rank,
            world_size=self.world_size,
            timeout=timeout,
        )
        self._is_initialized = True
        dist.all_reduce(torch.zeros(1, device=place))  # NCCL connects only in the first collective

    def destroy(self) -> None:
        if not self._is_initialized:
            return
        self._is_initialized = False
        with suppress(RuntimeError):
            dist.group.WORLD.abort()  # type: ignore[union-attr]  # a plain destroy may wait for the lost rank
        dist.destroy_process_group()

    def all_reduce(self, x: Tensor) -> Tensor:
        """The sum over all ranks. `x` may be overwritten."""
        if self.world_size == 1:
            return x
        if self._sums_in_rank_order:
            first, *others = self._gather(x)
            return sum(others, start=first)
        if self._is_initialized:
            with _translate_lost_rank():
                dist.all_reduce(x)
        return x

    def all_gather(self, x: Tensor, width: int) -> Tensor:
        """All `width` columns, where `x` holds this rank's `shard_range(width)`."""
        if self.world_size == 1:
            return x
        padding = cdiv(width, self.world_size) - x.shape[1]  # a collective needs one shape on all ranks
        shards = []
        for rank, padded in enumerate(self._gather(F.pad(x, (0, padding)))):
            shard_width = len(_shard(width, index=rank, num_shards=self.world_size))
            shards.append(padded[:, :shard_width])
        return torch.cat(shards, dim=1)

    def broadcast(self, x: Tensor) -> None:
        """Overwrite `x` with rank 0's values. Different hardware may sample different tokens from the same logits."""
        if self._is_initialized:
            with _translate_lost_rank():
                dist.broadcast(x, src=0)

    def _gather(self, x: Tensor) -> list[Tensor]:
        """Every rank's `x`, in the order of the ranks."""
        if not self._is_initialized:
            return list(x.repeat(self.world_size, 1, 1))  # takes the same memory, for the profile run
        gathered = list(x.new_empty(self.world_size, *x.shape))
        with _translate_lost_rank():
            dist.all_gather(gathered, x.contiguous())
        return gathered

    def _start_store_server(self) -> dist.TCPStore:
        """Rank 0 keeps one store for every rendezvous. Binding the socket here keeps the store on --master-addr."""
        host = self._master_addr
        port = self._master_port
        try:
            listener = socket.create_server((host, port))
        except OSError as error:
            raise FatalError(f"rank 0 cannot listen on {host}:{port}: {error.strerror}") from None
        return dist.TCPStore(host, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def group_name(settings: RankSettings) -> str:
    """The same for all ranks of a group, and different for every other group on the bus."""
    if settings.world_size == 1:
        return f"{socket.gethostname()}/{os.getpid()}-{os.urandom(2).hex()}"
    host = socket.gethostname() if is_loopback(settings.master_addr) else settings.master_addr
    return f"{host}:{settings.master_port}"


def _shard(size: int, index: int, num_shards: int) -> range:
    """One part of `range(size)`. The parts differ in length by one at most."""
    return range(size * index // num_shards, size * (index + 1) // num_shards)


@contextmanager
def _translate_lost_rank() -> Iterator[None]:
    """Turn a failed collective into a lost connection, after which the worker joins the bus again."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # gloo raises nothing narrower
        raise ConnectionLostError(f"another rank did not answer: {str(error).splitlines()[0]}") from None
