"""/live, /ready and /health through a gateway's life, and what --metrics-port offers."""

import random
import time

import httpx

from tests.gateway.fakes import OneBusTable, cluster_status
from tests.gateway.http.serving import in_event_loop
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.app import create_monitoring_app


@in_event_loop
async def test_a_gateway_is_ready_from_first_serving_until_a_recovery_has_taken_too_long():
    long_ago = time.monotonic() - 2000
    table = OneBusTable(GatewaySettings(api_key=("key",), recovery_timeout=1000), random.Random(0), long_ago)
    http = httpx.AsyncClient(transport=httpx.ASGITransport(create_monitoring_app(table)), base_url="http://gateway")

    async def probes():
        return [(await http.get(path)).status_code for path in ("/live", "/ready", "/health")]

    def serve_and_lose_the_worker(now):
        table.receive("", cluster_status(), now)
        table.tick(now)
        table.receive("", cluster_status(without=["worker"]), now)

    assert await probes() == [200, 503, 503]
    serve_and_lose_the_worker(long_ago)
    assert await probes() == [200, 503, 503]
    serve_and_lose_the_worker(time.monotonic())
    assert await probes() == [200, 200, 503]
    table.receive("", cluster_status(), time.monotonic())
    assert await probes() == [200, 200, 200]
    table.admission.draining = True
    assert await probes() == [200, 503, 503]

    assert (await http.get("/metrics")).is_success
    for path in ("/", "/status", "/v1/models", "/openapi.json", "/docs"):
        assert (await http.get(path)).status_code == 404
