"""Putting a runner together from a model's files and a worker's settings: model, adapters and drafter."""

from dataclasses import replace

import torch

from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import adapter_folder
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.settings import ModelSource, WorkerSettings
from tokenbus_worker.backends import open_backend
from tokenbus_worker.batching.graphs import GraphRunner
from tokenbus_worker.devices.interface import Device
from tokenbus_worker.distributed import ParallelGroup
from tokenbus_worker.layers.loader import WeightLoader
from tokenbus_worker.models import read_model_config
from tokenbus_worker.models.interface import Model, ModelConfig
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.runner.spec_decode.decoder import Drafter, SpecDecoder
from tokenbus_worker.runner.spec_decode.draft_model import DraftModel
from tokenbus_worker.runner.spec_decode.ngram import propose_ngram
from tokenbus_worker.startup.conflicts import check_settings, check_vocabulary
from tokenbus_worker.startup.memory import check_weights_fit, weight_bytes
from tokenbus_worker.startup.selfcheck import check_kernels
from tokenbus_worker.weights.checkpoint import Checkpoint, RandomCheckpoint, SafetensorsCheckpoint
from tokenbus_worker.weights.lora import LoraAdapters


class ModelBuilder:
    def __init__(
        self, welcome: Welcome, source: ModelSource, settings: WorkerSettings, device: Device, ranks: ParallelGroup
    ) -> None:
        self._welcome, self._source, self._settings, self._device = welcome, source, settings, device
        card = welcome.model
        self.files = ModelFiles.matching(card, source)
        self._family = read_model_config(self.files, card.rope, source.trust_remote_code)
        check_settings(card.name, self._family, settings)
        self._draft = self._read_draft(settings.draft_model) if settings.draft_model else None
        checkpoint = self._checkpoint(self.files, self._family)
        backend = open_backend(
            "reference" if settings.disable_custom_kernels else settings.backend, device, checkpoint.dtype
        )
        adapters = LoraAdapters({each.name: adapter_folder(each, source) for each in card.adapters})
        self.loader = WeightLoader(
            checkpoint,
            backend,
            ranks,
            device,
            card.max_total_tokens,
            settings.quantize,
            settings.kv_cache_dtype,
            adapters,
        )

    def runner(self, batch_size: int, batch_tokens: int) -> ModelRunner:
        runner = ModelRunner(self.loader, self._build(self._family, self.loader), batch_size, self._welcome.settings)
        if self._settings.speculate:
            drafter, rows = self._drafter(runner), min(self._device.draft_rows, batch_tokens)
            runner.speculation = SpecDecoder(self._device, runner.slots, drafter, rows)
        return runner

    def _read_draft(self, model: str) -> tuple[ModelFiles, ModelConfig]:
        files = ModelFiles(model, None, download_dir=self._source.download_dir)
        check_vocabulary(self._welcome.model.name, self.files, files)
        family = read_model_config(files, None, self._source.trust_remote_code)
        check_settings(f"--draft-model {files.source}", family, self._settings)
        return files, family

    def _drafter(self, runner: ModelRunner) -> Drafter:
        if not self._draft:
            return propose_ngram
        files, family = self._draft
        loader = replace(self.loader, checkpoint=self._checkpoint(files, family), adapters=LoraAdapters({}))
        runner.graphs.append(GraphRunner(loader.backend, runner.slots, self._build(family, loader)))
        return DraftModel(runner.graphs[-1], runner.sampler, self._family.vocab_size)

    def _build(self, family: ModelConfig, loader: WeightLoader) -> Model:
        check_weights_fit(weight_bytes(family, loader), self._device.room())
        if loader.backend.name != "reference":
            check_kernels(family, loader)
        model = family.build(loader)
        loader.adapters.check_all_used()
        return model

    def _checkpoint(self, files: ModelFiles, family: ModelConfig) -> Checkpoint:
        dtype = None if self._settings.dtype == "auto" else getattr(torch, self._settings.dtype)
        if not self._welcome.model.random_weights:
            return SafetensorsCheckpoint(files.weight_files(), dtype, family.quantization_config)
        if family.quantization_config:
            raise FatalError(
                "--load-format random cannot follow a quantization_config; --quantize rounds random weights"
            )
        named = {"float16": torch.float16, "float32": torch.float32}.get(family.dtype, torch.bfloat16)
        return RandomCheckpoint(dtype or named, self._device.place)
