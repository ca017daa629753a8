"""A supervisor's whole job: the gateway and the generations of every model, kept in line with the config."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from tokenbus_cli.fleet.bus_watch import BusWatch
from tokenbus_cli.fleet.config import FleetConfig, ModelConfig
from tokenbus_cli.fleet.follower import ConfigFollower
from tokenbus_cli.fleet.generation import Generation, Host
from tokenbus_cli.fleet.rollout import Rollout, Stage
from tokenbus_cli.process.child_group import ChildGroup
from tokenbus_cli.process.service import ServiceSpec
from tokenbus_cli.process.supervisor import Supervisor
from tokenbus_common.bus.address import BusAddress
from tokenbus_common.errors import FatalError
from tokenbus_common.logs import log
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.protocol.control import Role
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.settings import BusSettings


class Fleet:
    """Runs `roles` for every model. With a follower, the config may change."""

    def __init__(
        self, config: FleetConfig, follower: ConfigFollower | None, roles: frozenset[Role], private_folder: Path
    ) -> None:
        self._config = config
        self._follower = follower
        self._supervisor = Supervisor()
        # The health file stands for the whole server, so the supervisor touches it and the children do not.
        child_process = config.process.model_copy(update={"health_file": None})
        self._host = Host(self._supervisor, roles, child_process, private_folder)
        self._rollout = Rollout(self._new_stage)
        self._gateways: ChildGroup | None = None
        self._logged_failures: dict[str, str] = {}
        self._has_been_ready = False
        self._is_stopping = False
        self._got_hangup = False

    def run(self, on_ready: Callable[[list[ModelInfo]], None]) -> None:
        """Returns after SIGTERM or SIGINT, once the gateway has drained. A further SIGINT cuts the drain short.

        Calls `on_ready` once, with the models that were read here, when some model can be served and no child is still
        on its first start. Raises FatalError if none can start. A server that has been able to serve never gives up.
        """
        for signum in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signum, self._on_stop_signal)
        if self._follower:
            signal.signal(signal.SIGHUP, self._on_hangup)
        announced = False
        try:
            self._apply_config()
            while not self._is_stopping or (self._gateways and not self._gateways.has_ended):
                self._tick(time.monotonic())
                if self._can_serve():
                    self._has_been_ready = True
                    self._touch_health_file()
                    if not announced and self._is_settled():
                        announced = True
                        on_ready(self._ready_models())
                self._supervisor.run_once()
        finally:
            self._supervisor.stop()

    def _apply_config(self) -> None:
        for warning in self._config.warnings:
            log.warning(warning)
        self._rollout.apply(self._config)

    def _new_stage(self, config: ModelConfig) -> Stage:
        generation = Generation(config, self._host)
        watch = BusWatch(BusAddress.parse(generation.bus), config.digest) if self._follower else None
        return Stage(generation, watch)

    def _on_stop_signal(self, signum: int, _frame: object) -> None:
        self._is_stopping = True
        if self._gateways:
            self._gateways.drain(signum)
        self._supervisor.wake()

    def _on_hangup(self, _signum: int, _frame: object) -> None:
        self._got_hangup = True
        self._supervisor.wake()

    def _tick(self, now: float) -> None:
        got_hangup = self._got_hangup
        self._got_hangup = False
        if self._follower and self._follower.poll(now, at_once=got_hangup):
            self._config = self._follower.config
            self._apply_config()
        if got_hangup:
            self._rollout.retry()
        self._rollout.tick(now)
        self._report_failures()
        if "gateway" in self._host.roles and not self._is_stopping:
            self._update_gateway()

    def _report_failures(self) -> None:
        """Only a server that has never been ready gives up, and only when none of its models can start."""
        failures = self._rollout.local_failures()
        if not self._has_been_ready:
            if self._gateways and self._gateways.failure:
                raise FatalError(self._gateways.failure.cause)
            if failures and len(failures) == len(self._rollout.stages):
                named = "; ".join(f"{name}: {cause}" for name, cause in failures.items())
                raise FatalError(named if len(failures) > 1 else next(iter(failures.values())))
        for name, cause in failures.items() - self._logged_failures.items():
            log.error("a model's settings are not in force", model=name, cause=cause)
        self._logged_failures = failures

    def _update_gateway(self) -> None:
        problems = [f"{name}: {cause}" for name, cause in self._rollout.failures().items()]
        if self._follower and self._follower.problem:
            problems.insert(0, self._follower.problem)
        config = self._config
        models = self._rollout.model_plans()
        plan = GatewayPlan(settings=config.gateway, models=models, tenants=config.tenants, problems=problems)
        spec = ServiceSpec(role="gateway", process=self._host.process, bus=BusSettings(), plan=plan)
        if self._gateways:
            self._gateways.update(spec)
        else:
            self._gateways = self._supervisor.add([spec])

    def _can_serve(self) -> bool:
        if self._gateways and not self._gateways.can_serve:
            return False
        stages = self._rollout.stages
        return not stages or any(stage.generation.can_serve for stage in stages)

    def _is_settled(self) -> bool:
        stages = self._rollout.wanted.values()
        return all(stage.failure or (stage.generation.can_serve and stage.generation.is_settled) for stage in stages)

    def _ready_models(self) -> list[ModelInfo]:
        readings = [stage.generation.reading for stage in self._rollout.wanted.values() if not stage.failure]
        return [reading.welcome.model for reading in readings if reading]

    def _touch_health_file(self) -> None:
        if health_file := self._config.process.health_file:
            with suppress(OSError):  # the health check reports a stale file itself
                health_file.touch()
