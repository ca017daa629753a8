"""Reading a model's description for its scheduler, in a thread, since that may download for an hour."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TypeVar

from tokenbus_cli.fleet.config import ModelConfig
from tokenbus_common.errors import FatalError
from tokenbus_common.model.adapter_files import has_changed, read_adapters
from tokenbus_common.model.adapter_ranks import check_ranks
from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.opening import open_model_files
from tokenbus_common.protocol.control import Welcome

Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelReading:
    welcome: Welcome  # what the scheduler sends to every member
    weight_bytes: int  # 0 if the weights were not fetched


def read_model(config: ModelConfig, fetches_weights: bool) -> ModelReading:
    """The weights are fetched here and not in a worker, since the progress bar needs the terminal."""
    settings = config.settings
    files = open_model_files(config.model, settings.revision, download_dir=settings.download_dir)
    model_info = read_model_info(files, config.model, settings)
    check_ranks(model_info, settings.download_dir)
    weight_files = files.weight_files() if fetches_weights and not model_info.random_weights else []
    welcome = Welcome(model=model_info, settings=config.shared, generation=config.digest)
    return ModelReading(welcome, weight_bytes=sum(file.stat().st_size for file in weight_files))


def reread_adapters(config: ModelConfig, earlier: ModelReading) -> ModelReading:
    """The earlier reading with the adapters of `config`. The model stays at the commit that it had."""
    flag_value = config.settings.lora_adapters
    adapters = read_adapters(flag_value, config.name, config.settings.download_dir) if flag_value else []
    model_info = earlier.welcome.model.model_copy(update={"adapters": adapters})
    check_ranks(model_info, config.settings.download_dir)
    return ModelReading(earlier.welcome.model_copy(update={"model": model_info}), earlier.weight_bytes)


def confirm_adapters(config: ModelConfig, earlier: ModelReading) -> ModelReading:
    """The earlier reading, for running workers that have no slots. Raises FatalError if an adapter was overwritten."""
    for adapter in earlier.welcome.model.adapters:
        if has_changed(adapter, config.settings.download_dir):
            raise FatalError(
                f"the files of the adapter {adapter.name} have changed, and a worker that restarts will refuse them; "
                "name a new folder for them in the config file, or set max-loras there"
            )
    return earlier


def in_background(work: Callable[[], Result], on_done: Callable[[], None]) -> Future[Result]:
    """Unlike an executor's thread, this one does not keep the process from ending."""
    future: Future[Result] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)
        on_done()

    threading.Thread(target=run, daemon=True).start()
    return future
