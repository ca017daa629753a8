"""The models that a gateway serves: which one a request names, and on which buses each runs."""

from collections.abc import Callable
from dataclasses import dataclass, field

from tokenbus_common.errors import RequestError
from tokenbus_common.plan import ModelPlan
from tokenbus_common.protocol.model_info import PLACEHOLDERS, ModelInfo
from tokenbus_common.settings import BusSettings
from tokenbus_gateway.upstream import Upstream

MAX_NAME_CHARS = 200  # of an unknown name that an error quotes
RETRIEVAL_TASKS = ("embed", "rerank")  # Any other task goes to a model that generates.


@dataclass(eq=False)
class ServedModel:
    plan: ModelPlan
    upstreams: list[Upstream] = field(default_factory=list)  # those of the plan; none once the model is removed

    @property
    def upstream(self) -> Upstream:
        """The first bus that serves, or else the one that is nearest to it."""
        return min(self.upstreams, key=lambda upstream: (not upstream.is_serving, len(upstream.missing)))

    @property
    def info(self) -> ModelInfo | None:
        """None until a scheduler has described the model."""
        return self.upstream.model if self.upstreams else None

    @property
    def is_pending(self) -> bool:
        """Whether a description is still to come."""
        return self.info is None and not self.plan.failure

    @property
    def name(self) -> str | None:
        info = self.info
        return self.plan.name or (info.name if info else None)

    @property
    def adapter_names(self) -> list[str]:
        info = self.info
        return [adapter.name for adapter in info.adapters] if info else self.plan.adapter_names


class Catalog:
    def __init__(self, new_upstream: Callable[[BusSettings, float], Upstream]) -> None:
        self.models: list[ServedModel] = []  # The first is the default model.
        self.retiring: list[Upstream] = []  # no longer in the plan, and kept until their requests have ended
        self._new_upstream = new_upstream

    @property
    def upstreams(self) -> list[Upstream]:
        return [upstream for model in self.models for upstream in model.upstreams] + self.retiring

    @property
    def is_serving(self) -> bool:
        """Whether any model is."""
        return any(model.upstream.is_serving for model in self.models)

    @property
    def max_total_tokens(self) -> int | None:
        """The longest context among the models that are known."""
        return max((upstream.model.max_total_tokens for upstream in self.upstreams if upstream.model), default=None)

    @property
    def may_take_images(self) -> bool:
        """Whether any model does, or has yet to be described."""
        if any(model.is_pending for model in self.models):
            return True
        return any(upstream.model.max_images for upstream in self.upstreams if upstream.model)

    def apply(self, plans: list[ModelPlan], now: float) -> None:
        unclaimed = {upstream.bus: upstream for upstream in self.upstreams}
        old_models = {model.plan.name: model for model in self.models}
        self.models = []
        for plan in plans:
            model = old_models.pop(plan.name, None) or ServedModel(plan)
            model.plan = plan
            model.upstreams = [
                unclaimed.pop(bus) if bus in unclaimed else self._new_upstream(bus, now) for bus in plan.buses
            ]
            self.models.append(model)
        for removed in old_models.values():
            removed.upstreams = []
        self.retiring = list(unclaimed.values())

    def find(self, name: str | None, task: str | None = None) -> ServedModel:
        """The model with this name, or with an adapter of this name. Raises RequestError if there is none.

        No name stands for the default model or, if that cannot do the task, for the first that can.
        """
        if not name or name in PLACEHOLDERS:
            return self._find_unnamed(task) if task else self.models[0]
        for model in self.models:
            if model.name in (name, None) or name in model.adapter_names:  # A model with no name yet may have any.
                return model
        served = ", ".join(each for model in self.models for each in (str(model.name), *model.adapter_names))
        raise RequestError(f"there is no model {name[:MAX_NAME_CHARS]}; this server has {served}", "unknown_model")

    def info(self, name: str | None) -> ModelInfo:
        """The description of the model that would generate. Raises RequestError until there is one."""
        info = self.find(name, "generate").info
        if info is None:
            raise RequestError("there is no scheduler yet, and it describes the model", "unavailable")
        return info

    def _find_unnamed(self, task: str) -> ServedModel:
        """A model that is not described yet may be able. The request waits for it, and is then routed again."""
        default = self.models[0]
        model_task = task if task in RETRIEVAL_TASKS else "generate"
        # A default model that has failed most likely generates, and no other may silently answer in its place.
        if default.is_pending or (default.info is None and model_task == "generate"):
            return default
        able = [model for model in self.models if model.info and model.info.task == model_task]
        pending = [model for model in self.models if model.is_pending]
        return (able or pending or [default])[0]
