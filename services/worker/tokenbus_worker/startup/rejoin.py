"""What a loaded worker does with a later welcome: obey the scheduler's settings, or end and name those that it cannot.

Nothing is loaded again. A worker that ends is started again by its supervisor, and then loads under the new settings.
"""

from dataclasses import dataclass

from tokenbus_common.errors import FatalError
from tokenbus_common.model.opening import open_served_files
from tokenbus_common.protocol.control import Welcome
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_worker.runner.model_runner import ModelRunner
from tokenbus_worker.startup.conflicts import check_embedding_settings
from tokenbus_worker.startup.context import WorkerContext
from tokenbus_worker.startup.limits import resolve_batch_limits
from tokenbus_worker.startup.load import LoadedModel, build_grammar_compiler, embedding_capacity
from tokenbus_worker.startup.origin import hash_model_files


@dataclass(frozen=True)
class _Change:
    subject: str  # a flag, or a part of the model
    old: object
    new: object

    def __str__(self) -> str:
        return f"{self.subject} is now {self.new or 'unset'} and was {self.old or 'unset'}"


def adopt_welcome(loaded: LoadedModel, welcome: Welcome, context: WorkerContext) -> None:
    """Bring the loaded model in line with the welcome. No sequence may be running."""
    _refuse(_model_changes(loaded.origin.welcome.model, welcome.model))
    if welcome.model.model_copy(update={"adapters": loaded.welcome.model.adapters}) != loaded.welcome.model:
        _adopt_files(loaded, welcome.model, context)
    if isinstance(loaded.runner, ModelRunner):
        _refuse(_limit_changes(loaded, welcome, context))
        _adopt_settings(loaded, loaded.runner, welcome, context)
    else:  # an embedding model has no buffers that depend on the limits
        check_embedding_settings(welcome, context)
        loaded.capacity = embedding_capacity(welcome, context)
    loaded.welcome = welcome


def _adopt_files(loaded: LoadedModel, model: ModelInfo, context: WorkerContext) -> None:
    """A new version of the model's small files may have other chat templates and EOS tokens."""
    files = open_served_files(model, context.source)
    old_hashes = loaded.origin.file_hashes
    new_hashes = hash_model_files(files)
    names = sorted(old_hashes | new_hashes)
    _refuse([_Change(f"the hash of {name}", old_hashes.get(name), new_hashes.get(name)) for name in names])
    if isinstance(loaded.runner, ModelRunner):
        loaded.runner.grammar_compiler = build_grammar_compiler(files, model)


def _adopt_settings(loaded: LoadedModel, runner: ModelRunner, welcome: Welcome, context: WorkerContext) -> None:
    """The ranks of a group may have loaded under different limits, so all that shapes a step follows the new ones."""
    limits = resolve_batch_limits(welcome, context)
    allocated = loaded.origin.capacity
    loaded.capacity = allocated.model_copy(
        update={
            "max_batch_size": min(allocated.max_batch_size, limits.max_batch_size),
            "max_batch_tokens": limits.max_batch_tokens,
            "draft_rows": limits.max_spec_step_tokens if allocated.max_draft_tokens else 0,
        }
    )
    runner.sampler.configure(welcome.settings)
    if runner.spec_decoder:
        runner.spec_decoder.max_step_tokens = limits.max_spec_step_tokens


def _model_changes(old: ModelInfo, new: ModelInfo) -> list[_Change]:
    """What the weights in memory depend on."""
    changes = [
        _Change("--load-format", _load_format(old), _load_format(new)),
        _Change("--rope-scaling", old.rope.get("rope_type"), new.rope.get("rope_type")),
        _Change("--rope-factor", old.rope.get("factor"), new.rope.get("factor")),
        _Change("--max-image-tokens", old.max_image_tokens, new.max_image_tokens),
        _Change("--max-loras", old.max_loras, new.max_loras),
        _Change("--max-lora-rank", old.max_lora_rank, new.max_lora_rank),
        _Change("--max-expert-lora-rank", old.max_expert_lora_rank, new.max_expert_lora_rank),
    ]
    if not old.max_images:  # No vision encoder was loaded.
        changes.append(_Change("--max-images", old.max_images, new.max_images))
    # A scheduler that cannot reach the Hub gives one commit another version than a scheduler that can.
    is_same_commit = old.commit is not None and old.commit == new.commit
    uses_stored_weights = not old.random_weights and not new.random_weights
    if uses_stored_weights and not is_same_commit:
        changes.append(_Change("the weights' version", old.weights_version, new.weights_version))
    # A step picks an adapter by its index, so the names may change.
    has_other_adapters = [adapter.digest for adapter in old.adapters] != [adapter.digest for adapter in new.adapters]
    if has_other_adapters and not new.max_loras:
        changes.append(_Change("--lora-adapters", _describe_adapters(old), _describe_adapters(new)))
    return changes


def _limit_changes(loaded: LoadedModel, welcome: Welcome, context: WorkerContext) -> list[_Change]:
    """The limits that exceed those for which the buffers and the memory profile were made."""
    origin = loaded.origin
    old_limits = resolve_batch_limits(origin.welcome, context)
    new_limits = resolve_batch_limits(welcome, context)
    old_seq_len = origin.welcome.model.max_total_tokens
    new_seq_len = welcome.model.max_total_tokens
    changes = []
    if new_limits.max_batch_size > old_limits.max_batch_size:
        changes.append(_Change("--max-batch-size", old_limits.max_batch_size, new_limits.max_batch_size))
    if new_limits.max_batch_tokens > old_limits.max_batch_tokens:
        changes.append(_Change("--max-batch-tokens", old_limits.max_batch_tokens, new_limits.max_batch_tokens))
    if new_seq_len > old_seq_len or origin.rope_depends_on_length:
        changes.append(_Change("--max-total-tokens", old_seq_len, new_seq_len))
    return changes


def _refuse(changes: list[_Change]) -> None:
    """End the worker if any value differs."""
    differences = "; ".join(str(change) for change in changes if change.old != change.new)
    if differences:
        raise FatalError(f"this worker must be started again, since the scheduler has changed: {differences}")


def _load_format(model: ModelInfo) -> str:
    return "random" if model.random_weights else "safetensors"


def _describe_adapters(model: ModelInfo) -> str:
    return ", ".join(f"{adapter.name} ({adapter.digest})" for adapter in model.adapters)
