"""Building a model runner from a model's files and a worker's settings: the model, its adapters and its drafter."""

from dataclasses import dataclass, replace

import torch

from tokenbus_common.logs import log
from tokenbus_common.model.adapter_files import adapter_folder
from tokenbus_common.model.adapter_ranks import RankLimits
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.gguf.files import GgufFiles
from tokenbus_common.model.opening import open_model_files, open_served_files
from tokenbus_common.protocol.control import Welcome
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.layers.lora_slots import LoraSlots
from tokenbus_worker.models import read_model_config
from tokenbus_worker.models.config import DecoderConfig
from tokenbus_worker.models.interface import Model, ModelConfig
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.runner.spec_decode.async_decoder import AsyncSpecDecoder
from tokenbus_worker.runner.spec_decode.decoder import SpecDecoder
from tokenbus_worker.runner.spec_decode.device_ngram import DeviceNgramLookup
from tokenbus_worker.runner.spec_decode.draft_model import DraftModel
from tokenbus_worker.runner.spec_decode.ngram import propose_ngram
from tokenbus_worker.startup.conflicts import check_model_supports_settings, check_same_vocabulary
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.drafts import resolve_max_draft_tokens
from tokenbus_worker.startup.limits import BatchLimits, resolve_graph_sizes
from tokenbus_worker.startup.memory import check_weights_fit, estimate_weight_bytes
from tokenbus_worker.startup.selfcheck import check_kernels
from tokenbus_worker.startup.weight_cache import open_weight_cache
from tokenbus_worker.startup.weight_loader import open_weight_loader, requested_dtype
from tokenbus_worker.weights.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from tokenbus_worker.weights.gguf.checkpoint import GgufCheckpoint
from tokenbus_worker.weights.lora import LoraAdapters

RANDOM_WEIGHT_DTYPES = {"float16": torch.float16, "float32": torch.float32}  # any other config gets bfloat16


@dataclass(frozen=True)
class _DraftSource:
    files: ModelFiles
    config: ModelConfig


class ModelBuilder:
    """The constructor checks the settings and opens the checkpoint and the backend. `build_runner` loads weights."""

    def __init__(self, welcome: Welcome, context: WorkerContext) -> None:
        self._welcome = welcome
        self._context = context
        model_info = welcome.model
        settings = context.settings

        self.files = open_served_files(model_info, context.source)
        self.config = read_model_config(self.files, model_info.rope, context.source.trust_remote_code)
        check_model_supports_settings(model_info.name, self.config, settings)
        self._draft = self._find_draft_model(settings.draft_model) if settings.draft_model else None

        checkpoint = self._open_checkpoint(self.files, self.config)
        loader = open_weight_loader(checkpoint, model_info, context)
        self.max_draft_tokens = resolve_max_draft_tokens(settings, self.config, loader.backend)
        self.loader = self._with_adapters(replace(loader, kv_cache_dtype=settings.kv_cache_dtype))

    def build_runner(self, limits: BatchLimits) -> ModelRunner:
        model = self._build_model(self.files, self.config, self.loader)
        runner = ModelRunner(self.loader, model, limits.max_batch_size, self._welcome.settings)
        if self.max_draft_tokens:
            runner.spec_decoder = self._build_spec_decoder(runner, limits.max_spec_step_tokens)
        return runner

    def all_files(self) -> list[ModelFiles]:
        """The model's, and the draft model's."""
        return [self.files, self._draft.files] if self._draft else [self.files]

    def group_settings(self) -> dict[str, str]:
        """By flag, what the ranks of a group must share for their collectives to match and to add up to one model.

        The values are resolved, so a default equals the same value spelled out. Sizes of caches may differ, since the
        scheduler takes the smallest.
        """
        settings = self._context.settings
        has_remote_code = not isinstance(self.config, DecoderConfig) and "auto_map" in self.files.config()
        runs_remote_code = has_remote_code and self._context.source.trust_remote_code
        graph_sizes = resolve_graph_sizes(self._context, self.loader.backend)
        return {
            "--device": self._context.device.place.type,
            "--backend": self.loader.backend.name.partition("/")[0],  # without the cpu backend's instruction set
            "--dtype": str(self.loader.checkpoint.dtype).removeprefix("torch."),
            "--quantize": settings.quantize or "unset",
            "--kv-cache-dtype": settings.kv_cache_dtype,
            "--deterministic": "set" if settings.deterministic else "unset",
            # A graph pads a batch, and so its collectives.
            "--cuda-graphs": ",".join(map(str, graph_sizes.decode)) or "0",
            "--cuda-graph-tokens": str(graph_sizes.max_mixed_tokens),
            "--phase": settings.phase,
            "--speculate": str(self.max_draft_tokens),
            "--draft-model": self._describe_draft_model(),
            "--trust-remote-code": "set" if runs_remote_code else "unset",
        }

    def _with_adapters(self, loader: WeightLoader) -> WeightLoader:
        """With empty slots, which the scheduler has filled as requests need them, or else with the listed adapters."""
        model = self._welcome.model
        if not model.max_loras:
            folders = {adapter.name: adapter_folder(adapter, self._context.source) for adapter in model.adapters}
            return replace(loader, adapters=LoraAdapters(folders))
        rank_limits = RankLimits(linear=model.max_lora_rank, expert=model.max_expert_lora_rank)
        max_bytes = self._context.device.room() - estimate_weight_bytes(self.config, loader)
        slots = LoraSlots(model.max_loras, rank_limits, loader.backend, loader.checkpoint, max_bytes)
        return replace(loader, lora_slots=slots)

    def _describe_draft_model(self) -> str:
        """By its contents, since every host may keep it under another path."""
        if self._draft is None:
            return "unset"
        files = self._draft.files
        weights = "random" if self._welcome.model.random_weights else files.weights_digest()
        return f"the model with fingerprint {files.fingerprint()} and weights {weights}"

    def _find_draft_model(self, model: str) -> _DraftSource:
        source = self._context.source
        files = open_model_files(model, revision=None, download_dir=source.download_dir)
        check_same_vocabulary(self._welcome.model.name, target=self.files, draft=files)
        config = read_model_config(files, None, source.trust_remote_code)
        check_model_supports_settings(f"--draft-model {files.source}", config, self._context.settings)
        return _DraftSource(files, config)

    def _build_spec_decoder(self, runner: ModelRunner, max_step_tokens: int) -> SpecDecoder | AsyncSpecDecoder:
        device = self._context.device
        slot_table = runner.slot_table
        draft_model = self._build_draft_model(runner)
        if not device.is_asynchronous:
            return SpecDecoder(device, slot_table, draft_model or propose_ngram, self.max_draft_tokens, max_step_tokens)
        drafter = draft_model or DeviceNgramLookup(device, self.loader.backend, slot_table)
        return AsyncSpecDecoder(device, slot_table, drafter, self.max_draft_tokens, max_step_tokens)

    def _build_draft_model(self, runner: ModelRunner) -> DraftModel | None:
        if self._draft is None:
            return None
        checkpoint = self._open_checkpoint(self._draft.files, self._draft.config)
        loader = replace(self.loader, checkpoint=checkpoint, adapters=LoraAdapters({}), lora_slots=None)
        graph_runner = runner.add_draft_model(self._build_model(self._draft.files, self._draft.config, loader))
        return DraftModel(graph_runner, runner.sampler, target_vocab_size=self.config.vocab_size)

    def _build_model(self, files: ModelFiles, config: ModelConfig, loader: WeightLoader) -> Model:
        check_weights_fit(estimate_weight_bytes(config, loader), free_bytes=self._context.device.room())
        if loader.backend.name != "reference":
            check_kernels(config, loader)
        # Packing fp32 weights is one copy, as reading them from the cache would be.
        is_rounded = loader.quantize or config.quantization_config or loader.checkpoint.dtype != torch.float32
        weight_cache = None
        if is_rounded and not self._welcome.model.random_weights:
            weight_cache = open_weight_cache(files, loader, self._context.settings)
        model = config.build(replace(loader, weight_cache=weight_cache))
        if weight_cache:
            log.info("weight cache", model=files.source, hits=weight_cache.num_hits, misses=weight_cache.num_misses)
        if loader.lora_slots:
            log.info("adapter slots", slots=self._welcome.model.max_loras, mib=loader.lora_slots.num_bytes >> 20)
        loader.adapters.check_all_used(loader.checkpoint)
        return model

    def _open_checkpoint(self, files: ModelFiles, config: ModelConfig) -> Checkpoint:
        dtype = requested_dtype(self._context.settings)
        if not self._welcome.model.random_weights:
            if isinstance(files, GgufFiles):
                return GgufCheckpoint(files, dtype)
            return SafetensorsCheckpoint(files.weight_files(), dtype, config.quantization_config)
        config_dtype = RANDOM_WEIGHT_DTYPES.get(config.dtype, torch.bfloat16)
        return RandomCheckpoint(dtype or config_dtype, self._context.device.place, config.quantization_config)
