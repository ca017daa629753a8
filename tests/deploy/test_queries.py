"""The alert rules and the dashboard, held against a real gateway's /metrics."""

import pytest

from tests.deploy.queries import alert_queries, dashboard_queries, unexposed_names


@pytest.mark.slow
def test_a_gateway_exposes_every_metric_and_label_that_a_query_names(processes, tiny_model):
    gateway = processes.gateway("serve", tiny_model, "--device", "cpu").ready()
    gateway.choice("Once", max_tokens=4)
    metrics = gateway.http.get("/metrics").text
    for query in [*alert_queries().values(), *dashboard_queries()]:
        assert not unexposed_names(query, metrics), query

    assert unexposed_names("tokenbus_absent", metrics) == {"tokenbus_absent"}
    assert unexposed_names('sum by (tenant) (tokenbus_model_sequences{state="idle"})', metrics) == {"tenant", "idle"}
