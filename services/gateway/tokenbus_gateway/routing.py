"""Which bus takes a request's next attempt, and when a reply moves to a newer bus."""

from tokenbus_common.protocol.control import Role
from tokenbus_gateway.request import Request, roles_for
from tokenbus_gateway.upstream import Upstream


def possible_upstreams(request: Request) -> list[Upstream]:
    """The buses whose model may serve the request, the preferred one first. Some may be waiting for members."""
    upstreams = request.served.upstreams
    if request.upstream:  # A reply stays where it began, where its prefix is cached and its arithmetic is the same.
        upstreams = [request.upstream, *upstreams]
    possible = [upstream for upstream in upstreams if upstream.model is None or request.can_continue(upstream.model)]
    if digest := request.inputs.model_digest:  # The reply began on another gateway.
        possible.sort(key=lambda upstream: upstream.model is None or upstream.model.digest != digest)
    return possible


def missing_role(request: Request, upstream: Upstream) -> Role | None:
    """The first role for which the request would have to wait on this bus."""
    for role in upstream.missing:
        if role in request.needed_roles:
            return role
    is_new = request.upstream is not upstream and not request.inputs.output
    if upstream.cluster.draining and is_new and "worker" in request.needed_roles:
        return "worker"
    return None


def would_wait(task: str, upstream: Upstream) -> bool:
    """Whether a new request would have to wait on this bus."""
    roles = roles_for(task)
    lacks_role = any(role in roles for role in upstream.missing)
    return lacks_role or (upstream.cluster.draining and "worker" in roles)


def can_move(request: Request, old: Upstream, new: Upstream) -> bool:
    """Whether the new bus would give the rest of the reply exactly as the old one would."""
    if not new.is_serving or not new.model or not request.model or request.num_prompt_tokens is None:
        return False
    is_same_model = new.model.digest == request.model.digest and request.can_continue(new.model)
    if not is_same_model:
        return False
    if "worker" in old.missing:  # The old workers have given way, so nothing is gained by staying.
        return True
    if new.numerics_ids != old.numerics_ids:
        return False
    max_tokens = request.inputs.sampling.max_tokens or request.model.max_total_tokens
    max_len = min(request.num_prompt_tokens + max_tokens, request.model.max_total_tokens)
    fits_context = max_len <= new.model.max_total_tokens and request.num_prompt_tokens <= new.model.max_input_tokens
    return fits_context and min(max_len, old.max_cache_tokens) <= new.max_cache_tokens
