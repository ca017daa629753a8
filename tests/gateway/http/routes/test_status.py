"""What each key may read of /metrics and /status."""

from tests.gateway.http.serving import in_event_loop, serve
from tokenbus_common.plan import GatewayPlan
from tokenbus_common.settings import GatewaySettings, TenantSettings


@in_event_loop
async def test_a_tenant_reads_nothing_of_other_tenants():
    tenants = {name: TenantSettings(keys=(f"key-of-{name}",)) for name in ("search", "mail")}
    settings = GatewaySettings(api_key=("key-of-operator",))
    async with serve() as frontend:
        models = frontend.table.plan.models
        frontend.table.apply(GatewayPlan(settings=settings, models=models, tenants=tenants, problems=["mail: bad"]), 0)

        async def read(path, name):
            return (await frontend.http.get(path, headers={"x-api-key": f"key-of-{name}"})).text

        for name in tenants:
            await frontend.http.post("/v1/completions", json={"prompt": "a"}, headers={"x-api-key": f"key-of-{name}"})
        assert 'tenant="search"' in await read("/metrics", "search")
        assert "not in force" in await read("/status", "search")
        for path in ("/metrics", "/status"):
            assert "mail" not in await read(path, "search")
            assert "mail" in await read(path, "operator")
