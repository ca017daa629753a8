"""The compose files, held against the Dockerfile and the real command line."""

import re
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import pytest
import yaml

from tokenbus_cli.main import app
from tokenbus_common.bus.keys import generate_keys
from tokenbus_common.settings import GatewaySettings, WorkerSettings

ROOT = Path(__file__).parent.parent
STACKS = ["compose.yaml", "deploy/compose.join.yaml"]


def role_of(service_name):
    return service_name.removeprefix("prefill-")


def read_services(file):
    """The services of a compose file, with every variable at its default."""
    text = (ROOT / file).read_text()
    text = re.sub(r"\$\{\w+:-([^}]*)\}", r"\1", text)
    return yaml.safe_load(text)["services"]


@pytest.mark.parametrize("file", STACKS)
def test_each_image_is_built_by_exactly_one_service(file):
    """Compose builds in parallel, and two builds of one tag fail with "already exists"."""
    services = read_services(file).values()
    builds = Counter(service["image"] for service in services if "build" in service)
    assert builds == {service["image"]: 1 for service in services}


@pytest.mark.parametrize("file", STACKS)
def test_each_build_target_is_a_stage_of_the_dockerfile(file):
    stages = re.findall(r"^FROM \S+ AS (\S+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    targets = {service["build"]["target"] for service in read_services(file).values() if "build" in service}
    assert targets
    assert targets <= set(stages)


@pytest.mark.parametrize("file", STACKS)
def test_each_service_runs_the_command_of_its_name(file):
    for name, service in read_services(file).items():
        command, _, _ = app.parse_args(service["command"], exit_on_error=False)
        assert command.__name__ == role_of(name)


@pytest.mark.parametrize("file", [*STACKS, "deploy/compose.gpu.yaml"])
def test_each_variable_is_a_setting_of_its_service(file, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "900")
    for name, service in read_services(file).items():
        app([role_of(name), "--help"])
        settings = set(re.findall(r"TOKENBUS_\w+", capsys.readouterr().out))
        variables = {variable for variable in service["environment"] if variable.startswith("TOKENBUS_")}
        if name == "gateway":
            variables.remove("TOKENBUS_DOWNLOAD_DIR")  # all services share it, and a gateway downloads nothing
        assert variables <= settings, name


def test_the_gateway_is_not_killed_before_its_drain_ends():
    grace_period = read_services("compose.yaml")["gateway"]["stop_grace_period"]
    assert int(grace_period.removesuffix("s")) > GatewaySettings().graceful_termination_timeout


@pytest.mark.parametrize("file", STACKS)
def test_no_worker_is_killed_before_its_drain_ends(file):
    workers = [service for name, service in read_services(file).items() if role_of(name) == "worker"]
    assert min(int(each["stop_grace_period"].removesuffix("s")) for each in workers) > WorkerSettings().drain_timeout


def test_the_fleets_services_agree_on_every_bus_of_the_example(tmp_path, monkeypatch):
    """Each service's merged command and variables go through the real command line, up to its supervisor."""
    supervised = {}

    def record_config(config, _follower, roles, _folder):
        (role,) = roles
        supervised[role] = config
        return Mock()

    monkeypatch.setattr("tokenbus_cli.commands.services.Fleet", record_config)
    monkeypatch.setattr("tokenbus_cli.commands.services.set_up_process", Mock())
    generate_keys(tmp_path)
    for name, override in read_services("deploy/compose.fleet.yaml").items():
        service = read_services("compose.yaml")[name]
        fleet_folder, mount_path, _ = override["volumes"][0].split(":")
        folders = {Path(mount_path): ROOT / fleet_folder, Path("/keys"): tmp_path}
        with monkeypatch.context() as patch:
            for variable, value in (service["environment"] | override["environment"]).items():
                if folder := folders.get(Path(str(value or "")).parent):
                    value = str(folder / Path(value).name)
                if value and variable.startswith("TOKENBUS_"):
                    patch.setenv(variable, value)
            command, arguments, _ = app.parse_args((service | override)["command"], exit_on_error=False)
            command(*arguments.args, **arguments.kwargs)

    assert supervised.keys() == set(map(role_of, read_services("compose.yaml")))
    buses = {model.name: model.bus.bus for model in supervised["gateway"].models}
    assert list(buses) == ["chat", "embed", "rerank"]
    assert all(bus.startswith("tcp://scheduler:") for bus in buses.values())
    assert list(supervised["gateway"].tenants) == ["search", "batch"]
    scheduler_models = supervised.pop("scheduler").models
    assert {model.name: model.listen_address.replace("0.0.0.0", "scheduler") for model in scheduler_models} == buses
    for config in supervised.values():
        assert {model.name: model.bus.bus for model in config.models} == buses
