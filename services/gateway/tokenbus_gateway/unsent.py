"""The open requests that wait in the gateway for their next attempt."""

from collections import Counter
from collections.abc import Iterator

from tokenbus_gateway.catalog import ServedModel
from tokenbus_gateway.request import Request


class UnsentRequests:
    """An ordered set of requests, with counts by model and tenant.

    A request is tried once after it is added. If it cannot be sent then, it waits until it is marked as untried again.
    """

    def __init__(self) -> None:
        # The dicts without values are ordered sets.
        self._requests: dict[Request, None] = {}
        self._untried: dict[Request, None] = {}
        self._counts: Counter[tuple[ServedModel, str | None]] = Counter()  # The tenant None stands for all tenants.

    def __len__(self) -> int:
        return len(self._requests)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._requests)

    def count(self, model: ServedModel, tenant: str | None = None) -> int:
        """How many requests wait for the model: one tenant's, or else all."""
        return self._counts[model, tenant]

    def add(self, request: Request) -> None:
        """A request that is here already keeps its place, and is marked as untried."""
        if request not in self._requests:
            self._requests[request] = None
            self._change_counts(request, +1)
        self._untried[request] = None

    def discard(self, request: Request) -> None:
        if request in self._requests:
            del self._requests[request]
            self._change_counts(request, -1)

    def set_model(self, request: Request, model: ServedModel) -> None:
        """Give a request that is here another model."""
        self._change_counts(request, -1)
        request.served = model
        self._change_counts(request, +1)

    def mark_all_untried(self) -> None:
        self._untried = dict(self._requests)

    def take_untried(self) -> Iterator[Request]:
        """The caller may add and discard requests while it iterates."""
        untried = self._untried
        self._untried = {}
        return (request for request in untried if request in self._requests)

    def _change_counts(self, request: Request, change: int) -> None:
        for key in ((request.served, None), (request.served, request.tenant)):
            self._counts[key] += change
            if not self._counts[key]:  # The key would keep a removed model in memory.
                del self._counts[key]
