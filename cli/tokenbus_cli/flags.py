"""The groups of settings, as the commands take them and as their help shows them."""

from typing import Annotated

from cyclopts import Parameter

from tokenbus_common.settings import (
    BusSettings,
    GatewaySettings,
    ModelCopy,
    ModelSettings,
    ModelSource,
    ProcessSettings,
    ProfileSettings,
    RankSettings,
    Replicas,
    SharedSettings,
    WorkerSettings,
)

Bus = Annotated[BusSettings, Parameter(name="*", group="Bus")]
Copy = Annotated[ModelCopy, Parameter(name="*", group="Model")]
Gateway = Annotated[GatewaySettings, Parameter(name="*", group="Gateway")]
Model = Annotated[ModelSettings, Parameter(name="*", group="Model")]
Process = Annotated[ProcessSettings, Parameter(name="*", group="Process")]
Profiling = Annotated[ProfileSettings, Parameter(name="*", group="Profile")]
Ranks = Annotated[RankSettings, Parameter(name="*", group="Ranks on several hosts")]
Counts = Annotated[Replicas, Parameter(name="*", group="Replicas")]
Shared = Annotated[SharedSettings, Parameter(name="*", group="Scheduling")]
Source = Annotated[ModelSource, Parameter(name="*", group="Model")]
Worker = Annotated[WorkerSettings, Parameter(name="*", group="Worker")]
