"""The card by which every process knows the model and its adapters."""

import hashlib
import json

from pydantic import BaseModel, ConfigDict

from tokenbus_common.errors import RequestError

PLACEHOLDERS = ("tgi", "dummy")  # what programs for TGI, and huggingface_hub's client, send for "the served one"


class AdapterInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None
    digest: str  # of its config and its weights


class ModelInfo(BaseModel):
    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None  # None for a folder
    snapshot: str | None = None  # where the scheduler's host keeps that commit
    fingerprint: str  # of its config and its tokenizer
    weights_digest: str | None  # a digest, where the scheduler has the weights at hand
    random_weights: bool
    vocab_size: int
    eos_token_ids: list[int]
    max_input_tokens: int
    max_total_tokens: int
    is_embedding_model: bool = False  # a sentence-transformers model, which gives one vector in place of a reply
    chat_template: str | None = None  # in place of the model's own
    tool_call_format: str | None = None
    rope: dict[str, str | int | float] = {}  # in place of those parameters of the config's rope
    adapters: list[AdapterInfo] = []

    @property
    def weights_version(self) -> str | None:
        """Changes whenever the weights do."""
        return self.weights_digest or self.commit

    @property
    def digest(self) -> str:
        """A hash of all that must stay the same for a reply to go on, apart from its adapter."""
        identity = [self.fingerprint, self.weights_version, self.rope, self.chat_template, self.tool_call_format]
        return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]

    def adapter_named(self, name: str | None) -> AdapterInfo | None:
        """What a request's `model` picks. None is the model itself."""
        if not name or name == self.name or name in PLACEHOLDERS:
            return None
        for adapter in self.adapters:
            if adapter.name == name:
                return adapter
        served = ", ".join([self.name, *(adapter.name for adapter in self.adapters)])
        raise RequestError(f"there is no model {name[:200]}; this server has {served}", "unknown_model")

    def adapter_digest(self, name: str | None) -> str | None:
        return next((adapter.digest for adapter in self.adapters if adapter.name == name), None)
