"""What a gateway serves, and to whom. Its supervisor sends a new plan whenever that changes."""

from tokenbus_common.settings import BusSettings, GatewaySettings, Settings, TenantSettings


class ModelPlan(Settings):
    name: str | None  # None for the model of a lone gateway, which its scheduler names
    buses: list[BusSettings]  # A request goes to the first that can serve it. There are several while settings change.
    adapter_names: list[str] = []
    failure: str | None = None  # why the model cannot start, unless an older bus still serves it


class GatewayPlan(Settings):
    settings: GatewaySettings = GatewaySettings()
    models: list[ModelPlan]  # The first is the default model.
    tenants: dict[str, TenantSettings] = {}  # by name, each with the keys of its `keys_file` among its own
    problems: list[str] = []  # why the config file, or a part of it, is not in force

    @classmethod
    def for_one_bus(cls, settings: GatewaySettings, bus: BusSettings) -> "GatewayPlan":
        return cls(settings=settings, models=[ModelPlan(name=None, buses=[bus])])
