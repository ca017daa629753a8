"""A request's attempts. Each is one trip through a bus, with a tokenizer and a detokenizer that are chosen for it."""

import itertools
import random

from tokenbus_common.protocol.control import HUB
from tokenbus_common.protocol.records import Route
from tokenbus_common.protocol.request import InferenceRequest
from tokenbus_common.protocol.scheduling import Cancel, Encode
from tokenbus_gateway.images.parts import with_digest_urls
from tokenbus_gateway.request import Request
from tokenbus_gateway.upstream import Upstream


class Attempts:
    """Starts and ends attempts. A request has at most one at a time, and the request table decides when."""

    def __init__(self, rng: random.Random) -> None:
        self.requests: dict[int, Request] = {}  # by the id of their current attempt
        self._ids = itertools.count(rng.getrandbits(62))  # a random start keeps gateways' ids apart
        self._rng = rng

    def start(self, request: Request, upstream: Upstream, *, weight: float | None, recovery_timeout: float) -> None:
        """The bus must have every role that the request needs, and the request's images must be loaded."""
        request.set_upstream(upstream)
        request.model = upstream.model
        request.tokenizer_id = upstream.assign_least_loaded("tokenizer", self._rng)
        needs_detokenizer = "detokenizer" in request.needed_roles
        request.route = Route(
            request_id=request.id,
            attempt=next(self._ids),
            gateway=upstream.id,
            detokenizer=upstream.assign_least_loaded("detokenizer", self._rng) if needs_detokenizer else "",
            tenant=request.tenant,
            traceparent=request.span.traceparent,
            weight=weight,
        )
        self.requests[request.route.attempt] = request
        inputs = _inputs_to_send(request)
        encode = Encode(route=request.route, request=inputs, recovery_timeout=recovery_timeout, adapter=request.adapter)
        upstream.send(request.tokenizer_id, encode)

    def release_tokenizer(self, request: Request) -> None:
        """The attempt no longer counts towards its tokenizer's load."""
        if request.upstream and request.tokenizer_id:
            request.upstream.release(request.tokenizer_id)
            request.tokenizer_id = None

    def end(self, request: Request, *, send_cancel: bool) -> None:
        """Does nothing for a request that is between two attempts."""
        route = request.route
        upstream = request.upstream
        if route is None or upstream is None:
            return
        if send_cancel:
            cancel = Cancel(attempt=route.attempt)
            upstream.send(HUB, cancel)
            if request.tokenizer_id:  # The attempt may still be in that tokenizer's queue.
                upstream.send(request.tokenizer_id, cancel)
        del self.requests[route.attempt]
        self.release_tokenizer(request)
        if route.detokenizer:
            upstream.release(route.detokenizer)
        request.route = None


def _inputs_to_send(request: Request) -> InferenceRequest:
    """The client's request, with the model's sampling defaults, the images' digests and the tokens so far."""
    # The defaults are part of the model's digest, so a reply that has begun never goes on under others.
    sampling = request.inputs.sampling.with_defaults(request.model.sampling_defaults if request.model else {})
    images = request.images
    chat = with_digest_urls(images.chat, images.digests) if images else request.inputs.chat
    output = list(request.output_token_ids)
    return request.inputs.model_copy(update={"sampling": sampling, "chat": chat, "output": output})
