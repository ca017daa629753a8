"""The groups of settings as command-line flags, each under a heading of the help."""

from typing import Annotated

from cyclopts import Parameter

from tokenbus_common.settings import (
    BusSettings,
    ConfigSettings,
    GatewaySettings,
    ModelCopy,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    ProfileSettings,
    RankSettings,
    RecordSettings,
    Replicas,
    SharedSettings,
    WorkerSettings,
)

# With name="*", each field of a group is a flag of its own, with no prefix.
BusFlags = Annotated[BusSettings, Parameter(name="*", group="Bus")]
ConfigFlags = Annotated[ConfigSettings, Parameter(name="*", group="Config file")]
GatewayFlags = Annotated[GatewaySettings, Parameter(name="*", group="Gateway")]
ModelFlags = Annotated[ModelSettings, Parameter(name="*", group="Model")]
ModelCopyFlags = Annotated[ModelCopy, Parameter(name="*", group="Model")]
ModelSourceFlags = Annotated[ModelSource, Parameter(name="*", group="Model")]
ProcessFlags = Annotated[ProcessSettings, Parameter(name="*", group="Process")]
ProfileFlags = Annotated[ProfileSettings, Parameter(name="*", group="Profile")]
RankFlags = Annotated[RankSettings, Parameter(name="*", group="Ranks on several hosts")]
RecordFlags = Annotated[RecordSettings, Parameter(name="*", group="Recording")]
ReplicaFlags = Annotated[Replicas, Parameter(name="*", group="Replicas")]
SharedFlags = Annotated[SharedSettings, Parameter(name="*", group="Scheduling")]
WorkerFlags = Annotated[WorkerSettings, Parameter(name="*", group="Worker")]


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")
