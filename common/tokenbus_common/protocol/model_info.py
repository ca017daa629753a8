"""What every service knows of the served model and its adapters. The scheduler sends it in its welcome."""

import re
from typing import Literal

from pydantic import BaseModel, ConfigDict

from tokenbus_common.digest import json_digest
from tokenbus_common.errors import RequestError, prompt_too_long

# Programs for TGI, and huggingface_hub's client, send these names to mean the served model.
PLACEHOLDERS = ("tgi", "dummy")
SERVED_NAME = re.compile(r"\w[\w./:@+-]{0,199}", re.ASCII)  # of an adapter, or of a model in the config file


class AdapterInfo(BaseModel):
    """A LoRA adapter."""

    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None  # None for a folder
    digest: str  # of its config and its weights


class ModelInfo(BaseModel):
    """The served model: where its files are, what identifies them, and its limits."""

    model_config = ConfigDict(frozen=True)

    name: str  # as clients know it
    source: str  # a Hub id, or an absolute path on the scheduler's host
    commit: str | None  # None for a folder
    snapshot: str | None = None  # the folder in which the scheduler's host keeps that commit
    fingerprint: str  # a hash of the config, the tokenizer and the chat templates
    weights_digest: str | None  # only for a folder, since the scheduler downloads no weights
    hub_digest: str | None = None  # only for a Hub model: a hash of the git hashes of its weights and code
    random_weights: bool
    vocab_size: int
    eos_token_ids: list[int]
    max_input_tokens: int
    max_total_tokens: int
    is_embedding_model: bool = False  # an embedding model or a reranker, which gives a vector and no text
    is_reranker: bool = False  # whose vector is one score
    chat_template: str | None = None  # from --chat-template
    tool_call_format: str | None = None  # from --tool-call-format
    sampling_defaults: dict[str, int | float] = {}  # by field of SamplingParams, from generation_config.json
    rope: dict[str, str | int | float] = {}  # the rope parameters of config.json that flags override
    adapters: list[AdapterInfo] = []
    max_images: int = 0  # in one prompt; 0 for a model that takes none
    max_image_tokens: int | None = None  # from --max-image-tokens
    max_loras: int = 0  # the slots for adapters in each worker; with none, a worker loads the listed adapters at start
    max_lora_rank: int = 0  # of a slot's linear layers
    max_expert_lora_rank: int = 0  # of a slot's experts

    @property
    def task(self) -> Literal["generate", "embed", "rerank"]:
        if self.is_reranker:
            return "rerank"
        return "embed" if self.is_embedding_model else "generate"

    @property
    def weights_version(self) -> str | None:
        """Changes when the weights do, and not with a commit that leaves them alone."""
        return self.weights_digest or self.hub_digest

    @property
    def digest(self) -> str:
        """A hash of all that must stay the same for a reply to go on, apart from its adapter."""
        identity = [
            self.fingerprint,
            self.weights_version,
            self.random_weights,
            self.eos_token_ids,
            self.rope,
            self.chat_template,
            self.tool_call_format,
            self.sampling_defaults,
        ]
        return json_digest(identity)

    def prompt_too_long(self, num_tokens: int) -> RequestError:
        context = "" if self.is_embedding_model else f"in a context of {self.max_total_tokens}"
        return prompt_too_long(num_tokens, self.max_input_tokens, context)

    def adapter_named(self, name: str | None) -> AdapterInfo | None:
        """The adapter that a request's `model` picks, or None for the base model. An unknown name is an error."""
        if not name or name == self.name or name in PLACEHOLDERS:
            return None
        for adapter in self.adapters:
            if adapter.name == name:
                return adapter
        served = ", ".join([self.name, *(adapter.name for adapter in self.adapters)])
        raise RequestError(f"there is no model {name[:200]}; this server has {served}", "unknown_model")

    def adapter_digest(self, name: str | None) -> str | None:
        """None unless the name is an adapter's."""
        for adapter in self.adapters:
            if adapter.name == name:
                return adapter.digest
        return None
