"""A request table with the services behind it played in the same process, and an SDK port in front of it."""

import asyncio
import random
from contextlib import asynccontextmanager

from tests.model_info import with_adapters
from tests.servers import free_ports
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.control import PIPELINE_ROLES, ClusterStatus, MemberInfo
from tokenbus_common.protocol.output import DirectResult, Output, OutputEnd, OutputExtras, PositionLogprobs
from tokenbus_common.protocol.scheduling import Accepted, Encode
from tokenbus_common.settings import BusSettings, GatewaySettings
from tokenbus_gateway.core import RequestTable
from tokenbus_gateway.images.loader import ImageLoader
from tokenbus_gateway.request import local_time
from tokenbus_gateway.sdk_server import serve_sdk
from tokenbus_gateway.sdk_server.limits import PortLimits

LOGPROBS = PositionLogprobs(token_ids=[7], token_bytes=[b"x"], is_special=[False], logprobs=[-1])


def cluster_status(*extra_ids, without=()):
    """One member of each role, whose id is the role. An extra id such as "tokenizer-2" begins with its role."""
    member_ids = [member_id for member_id in (*PIPELINE_ROLES, *extra_ids) if member_id not in without]
    members = [MemberInfo(role=member_id.partition("-")[0], id=member_id, host="", pid=0) for member_id in member_ids]
    return ClusterStatus(members=members)


class OneBusTable(RequestTable):
    """A lone gateway's table, which is driven as the core of its one bus."""

    def __init__(self, settings, rng, now, wall_clock=local_time):
        super().__init__(GatewayPlan.for_one_bus(settings, BusSettings()), rng, now, wall_clock)
        (self.upstream,) = self.catalog.upstreams
        self.receive = self.upstream.receive
        self.reset = self.upstream.reset

    def tick(self, now):
        super().tick(now)
        return self.upstream.tick(now)


class AnsweringTable(OneBusTable):
    """Answers each attempt with the token 7, whose text is "x". With `finishes=False` the reply then stays open."""

    def __init__(self, finishes=True, settings=None, wall_clock=local_time):
        super().__init__(settings or GatewaySettings(), random.Random(0), 0, wall_clock)
        self.finishes = finishes
        self.tokenizer_inputs = []
        self.load_images = ImageLoader(self).start
        self.receive("", with_adapters(first="1", second="2"), 0)
        self.receive("", cluster_status(), 0)
        self.wake = lambda: asyncio.get_running_loop().call_soon(self.answer)

    def take_images(self, max_images):
        self.upstream.model = self.upstream.model.model_copy(update={"max_images": max_images})

    def answer(self):
        for _, message in self.tick(0):
            if isinstance(message, Encode):
                self.tokenizer_inputs.append(message.request)
                self.receive("", Accepted(attempt=message.route.attempt, num_prompt_tokens=1), 0)
                if message.request.task == "rerank":
                    self.receive("", DirectResult(attempt=message.route.attempt, embedding=[0.5]), 0)
                else:
                    self.send_token(message.route.attempt, is_last=self.finishes)

    def send_token(self, attempt, text="x", is_last=False):
        ends = {attempt: OutputEnd(finish_reason="length", num_cached_tokens=0)} if is_last else {}
        extras = {0: OutputExtras(logprobs=[LOGPROBS])}
        self.receive("", Output(attempts=[attempt], token_ids=[7], texts=[text], ends=ends, extras=extras), 0)


@asynccontextmanager
async def sdk_port(table, host="127.0.0.1", limits=None, **settings):
    """Serve the table on a free port, and yield the address."""
    (port,) = free_ports(1)
    async with serve_sdk(table, GatewaySettings(host=host, zmq_port=port, **settings), limits or PortLimits()):
        yield f"tcp://[{host}]:{port}" if ":" in host else f"tcp://{host}:{port}"
