"""The simulation's clients: their random requests, and the check of what each one received."""

from dataclasses import dataclass, field

from tests.simulation.toy_model import POISON_TOKEN_ID, expected_reply
from tests.simulation.violations import Fault, require
from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.request import InferenceRequest, SamplingParams
from tokenbus_common.protocol.steps import BLOCK_SIZE
from tokenbus_gateway.core import RequestTable

MAX_HISTORY_TOKENS = 118  # With a turn's new tokens and its reply, this fits the smallest KV cache.
POISON_PROBABILITY = 0.15
MODEL_NAMES = [None, "a", "b"]  # The base model and its adapters, whose first digests equal their names.
SEEDS_PER_MODEL = 3


@dataclass(eq=False)
class Client:
    """As the SDK does, a client continues through another gateway when its own is lost."""

    request: InferenceRequest
    starts_after: "Client | None" = None
    overtakes: "Client | None" = None  # A less urgent client, whose first token this one waits for.
    is_poisoned: bool = False
    adapter_digest: str | None = None
    token_ids: list[int] = field(default_factory=list)
    text: str = ""
    outcome: str | None = None  # A finish reason, an error code or "cancelled".
    gateway: RequestTable | None = None
    handle: object = None  # The gateway's record of the request.

    @property
    def is_active(self):
        if self.outcome:
            return False
        if self.overtakes:
            return bool(self.overtakes.token_ids or self.overtakes.outcome)
        return self.starts_after is None or self.starts_after.outcome is not None

    def send(self, gateway, now):
        request = self.request.model_copy(update={"output": list(self.token_ids)})
        self.gateway = gateway
        self.handle = gateway.open(request, self.on_output, now)

    def cancel(self):
        self.gateway.cancel(self.handle)
        self.outcome = "cancelled"

    def on_output(self, output):
        require(self.outcome is None, Fault.OUTPUT_AFTER_END, f"it had ended with {self.outcome}")
        if isinstance(output, RequestError):
            self.outcome = output.code
            return
        self.token_ids += output.token_ids
        self.text += output.text
        self.outcome = output.finish_reason

    def check_reply(self):
        expected = expected_reply(self.request, self.adapter_digest)
        token_ids = expected.token_ids
        text = expected.text
        outcome = expected.finish_reason
        if self.outcome == "cancelled":
            token_ids = token_ids[: len(self.token_ids)]
            text = text[: len(self.text)]
            outcome = "cancelled"
        elif self.is_poisoned:
            token_ids = []
            text = ""
            outcome = "internal"
        # An error cuts the tokens short, so it is reported ahead of them.
        if self.outcome not in ("stop", "length"):
            require(self.outcome == outcome, Fault.WRONG_END, f"{self.outcome} in place of {outcome}")
        require(self.token_ids == token_ids, Fault.WRONG_TOKENS, f"{self.token_ids} in place of {token_ids}")
        require(self.text == text, Fault.WRONG_TEXT, f"{self.text!r} in place of {text!r}")
        require(self.outcome == outcome, Fault.WRONG_END, f"{self.outcome} in place of {outcome}")


def random_clients(rng, model_names=None):
    """Clients whose prompts share prefixes. Some continue an earlier client's conversation, and one may be poisoned."""
    model_names = model_names or MODEL_NAMES[: rng.choice([1, 1, 3])]
    priorities = rng.choice([[0], [-1, 0, 1, 5]])
    prefixes = random_prefixes(rng)
    clients = []
    for _ in range(rng.randint(1, 10)):
        priority = rng.choice(priorities)
        request = first_turn(rng, rng.choice(prefixes), model_names, priority)
        less_urgent = [client for client in clients if client.request.sampling.priority > priority]
        clients.append(Client(request, overtakes=less_urgent[-1] if less_urgent else None))
    # The later turns run one by one, so that the blocks of the earlier turn may have been swapped out by then.
    for earlier in rng.choices(clients, k=rng.choice([0, 3, 6])):
        clients.append(Client(next_turn(rng, earlier.request), starts_after=clients[-1]))
    for client in clients:
        client.adapter_digest = client.request.model
    if rng.random() < POISON_PROBABILITY:
        poisoned = rng.choice(clients)
        poisoned.is_poisoned = True
        poisoned.request.prompt.append(POISON_TOKEN_ID)
    return clients


def random_prefixes(rng):
    """They are made of only two blocks, so that equal blocks come to follow different ones."""
    blocks = [rng.choices(range(1, 9), k=BLOCK_SIZE) for _ in range(2)]
    prefixes = []
    for _ in range(3):
        token_ids = rng.choice(blocks) + rng.choice(blocks) + rng.choice(blocks)
        prefixes.append(token_ids[: rng.choice([0, 16, 33, 48])])
    return prefixes


def first_turn(rng, prefix, model_names, priority):
    max_tokens = rng.randint(1, 60)
    model_index, seed = divmod(rng.randrange(SEEDS_PER_MODEL * len(model_names)), SEEDS_PER_MODEL)
    sampling = SamplingParams(
        max_tokens=max_tokens,
        seed=seed,
        stop=rng.choice([[], [], ["b a", "ab a"], ["é"]]),
        priority=priority,
    )
    suffix = rng.choices([1, 2], k=rng.choice([1, 1, 2, 16, 19]))
    return InferenceRequest(model=model_names[model_index], prompt=prefix + suffix, sampling=sampling)


def next_turn(rng, earlier):
    history = earlier.prompt + expected_reply(earlier, earlier.model).token_ids
    suffix = rng.choices([1, 2], k=rng.randint(0, 3))
    sampling = earlier.sampling.model_copy(update={"max_tokens": rng.randint(1, 6)})
    return InferenceRequest(model=earlier.model, prompt=history[:MAX_HISTORY_TOKENS] + suffix, sampling=sampling)
