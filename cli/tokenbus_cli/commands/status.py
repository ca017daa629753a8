"""`tokenbus status`: a server's members and their load, as a table."""

import httpx
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tokenbus_common.errors import FatalError
from tokenbus_common.protocol.control import SERVICES, ClusterStatus


def show_status(url: str, api_key: str | None) -> bool:
    """Says whether the server would serve a request."""
    try:
        with httpx.Client(
            base_url=url, timeout=5, headers={"Authorization": f"Bearer {api_key}"} if api_key else {}
        ) as http:
            roster = ClusterStatus.model_validate_json(http.get("/status").raise_for_status().content)
            health = http.get("/health")
    except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
        raise FatalError(f"cannot get the status from {url}: {str(error).splitlines()[0]}") from None
    table = Table("role", "id", "host", "pid", "requests", "blocks used", "group", "rank", box=None)
    for member in sorted(roster.members, key=lambda each: SERVICES.index(each.role)):
        blocks = member.blocks and f"{member.blocks.used}/{member.blocks.total}"
        cells = member.role, member.id, member.host, member.pid, member.running, blocks, member.group, member.rank
        table.add_row(*(Text("" if cell is None else str(cell)) for cell in cells))
    console = Console()
    console.width = console.width if console.is_terminal else 200
    console.print(table)
    state = "serving" if health.is_success else health.json()["error"]["message"]
    blocks_line = f"{roster.blocks.used} used, {roster.blocks.cached} cached, {roster.blocks.total} in all"
    print(f"\n{state}: {roster.running} running, {roster.waiting} waiting; blocks: {blocks_line}")
    return health.is_success
