"""`tokenbus status`: a server's members and their load, as a table."""

import httpx
from pydantic import BaseModel
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import SERVICES, BlockUsage, MemberInfo

HTTP_TIMEOUT = 5
PIPE_WIDTH = 200  # columns for output that is no terminal, so that no cell is cut short


class Load(BaseModel):
    members: list[MemberInfo]
    running: int
    waiting: int
    blocks: BlockUsage


class ModelReport(Load):
    name: str | None
    cause: str = "serving"


class StatusReport(Load):
    """The body of /status. An older gateway's has only the totals."""

    models: list[ModelReport] = []
    problems: list[str] = []


def show_status(url: str, api_key: str | None) -> bool:
    """Print the status of the gateway at `url`. Returns whether the server would serve a request."""
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    try:
        with httpx.Client(base_url=url, timeout=HTTP_TIMEOUT, headers=headers) as http:
            response = http.get("/status").raise_for_status()
            report = StatusReport.model_validate_json(response.content)
            health = http.get("/health")
            state = "serving" if health.is_success else health.json()["error"]["message"]
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise FatalError(f"cannot get the status from {url}: {cause}") from None

    if len(report.models) > 1:
        for model in report.models:
            print(_summary(f"{model.name}: {model.cause}", model))
            _print_members(model.members)
            print()
    else:
        _print_members(report.members)
        print()
    print(_summary(state, report))
    for problem in report.problems:
        print(f"not in force: {problem}")
    return health.is_success


def _summary(state: str, load: Load) -> str:
    blocks = f"{load.blocks.used} used, {load.blocks.cached} cached, {load.blocks.total} in all"
    return f"{state}: {load.running} running, {load.waiting} waiting; blocks: {blocks}"


def _print_members(members: list[MemberInfo]) -> None:
    table = Table("role", "id", "host", "pid", "requests", "blocks used", "group", "rank", "phase", box=None)
    for member in sorted(members, key=lambda member: SERVICES.index(member.role)):
        blocks = f"{member.blocks.used}/{member.blocks.total}" if member.blocks else None
        values = (member.role, member.id, member.host, member.pid, member.running)
        table.add_row(*map(_cell, (*values, blocks, member.group, member.rank, member.phase)))
    console = Console()
    if not console.is_terminal:
        console.width = PIPE_WIDTH
    console.print(table)


def _cell(value: object) -> Text:
    return Text("" if value is None else str(value))
