"""The compose files, held against the Dockerfile and the real command line."""

import re
from collections import Counter
from pathlib import Path

import pytest
import yaml

from tokenbus_cli.main import app
from tokenbus_common.settings import GatewaySettings

ROOT = Path(__file__).parent.parent
STACKS = ["compose.yaml", "deploy/compose.join.yaml"]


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
        assert command.__name__ == name


@pytest.mark.parametrize("file", [*STACKS, "deploy/compose.gpu.yaml"])
def test_each_variable_is_a_setting_of_its_service(file, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "900")
    for name, service in read_services(file).items():
        app([name, "--help"])
        settings = set(re.findall(r"TOKENBUS_\w+", capsys.readouterr().out))
        variables = {variable for variable in service["environment"] if variable.startswith("TOKENBUS_")}
        if name == "gateway":
            variables.remove("TOKENBUS_DOWNLOAD_DIR")  # all services share it, and a gateway downloads nothing
        assert variables <= settings, name


def test_the_gateway_is_not_killed_before_its_drain_ends():
    grace_period = read_services("compose.yaml")["gateway"]["stop_grace_period"]
    assert int(grace_period.removesuffix("s")) > GatewaySettings().graceful_termination_timeout
