"""Which exception a gateway's error becomes."""

import pytest

from tests.gateway.fakes import AnsweringTable, sdk_port
from tests.gateway.http.serving import in_event_loop
from tokenbus import AsyncClient, AuthenticationError
from tokenbus_common.settings import GatewaySettings


@in_event_loop
async def test_a_key_that_is_removed_after_the_hello_raises_an_authentication_error():
    table = AnsweringTable(settings=GatewaySettings(api_key=("old", "new")))
    async with sdk_port(table) as address, AsyncClient(address, api_key="old") as client:
        assert (await client.generate("a")).text == "x"
        table.apply(table.plan.model_copy(update={"settings": GatewaySettings(api_key=("new",))}), 0)
        with pytest.raises(AuthenticationError, match="the API key is wrong"):
            await client.generate("a")
