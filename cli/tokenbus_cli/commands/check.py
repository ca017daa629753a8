"""`tokenbus check`: validating a config file without starting anything."""

from pathlib import Path

from tokenbus_cli.fleet.model_reading import read_model
from tokenbus_cli.fleet.reader import CommandLine, read_config
from tokenbus_common.errors import FatalError

PRIVATE_BUS = "ipc://private"


def check(file: Path, *, skip_models: bool = False) -> None:
    """Validate a config file, and list its models with their buses, and its tenants.

    Args:
        file: The file for --config.
        skip_models: Do not open the models and adapters, as on a host that has no access to them.
    """
    config = read_config(CommandLine(flags={}, config_file=file, private_bus=PRIVATE_BUS, needs_model=False))
    for model in config.models:
        facts = [model.model]
        if not skip_models:
            try:
                info = read_model(model, fetches_weights=False).welcome.model
            except FatalError as error:
                raise FatalError(f"models.{model.name}: {error}") from None
            facts.append(f"to {info.task}, with a context of {info.max_total_tokens}")
        if model.adapter_names:
            facts.append(f"adapters {', '.join(model.adapter_names)}")
        if not str(model.bus.bus).startswith(PRIVATE_BUS):
            facts.append(f"bus {model.bus.bus}")
        print(f"model {model.name}: {'; '.join(facts)}")
    for name, tenant in config.tenants.items():
        print(f"tenant {name}: {len(tenant.keys)} {'key' if len(tenant.keys) == 1 else 'keys'}")
    print(f"{file} is valid" if config.models else f"{file} is valid, with MODEL on the command line")
