"""The alert rules, the dashboard and the autoscaler's query under promtool."""

import subprocess
from pathlib import Path

import yaml

from tests.deploy.api_server import OPTIONS, render_example
from tests.deploy.queries import MONITORING, alert_queries, dashboard_queries

RULE_TESTS = Path(__file__).parent / "alerts_test.yaml"


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stdout + result.stderr


def test_every_alert_fires_when_it_should():
    promtool("check", "rules", MONITORING / "alerts.yaml")
    promtool("test", "rules", RULE_TESTS)
    cases = [case for test in yaml.safe_load(RULE_TESTS.read_text())["tests"] for case in test["alert_rule_test"]]
    assert {case["alertname"] for case in cases if case["exp_alerts"]} == alert_queries().keys()


def test_every_query_of_the_dashboard_parses(tmp_path):
    rules = [{"record": f"query_{index}", "expr": query} for index, query in enumerate(dashboard_queries())]
    assert rules
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yaml")


def test_the_autoscaler_counts_a_models_sequences_once_however_many_gateways_report_them(tmp_path):
    scalers = {each["metadata"]["name"]: each for each in render_example(OPTIONS) if each["kind"] == "ScaledObject"}
    query = scalers["tokenbus-a-chat-worker"]["spec"]["triggers"][0]["metadata"]["query"]
    series = [
        {
            "series": f'tokenbus_model_sequences{{namespace="default", job="tokenbus-metrics", '
            f'instance="{gateway}", model="{model}", state="{state}"}}',
            "values": str(count),
        }
        for gateway in ("a", "b")
        for model, state, count in [("chat", "running", 30), ("chat", "waiting", 12), ("embed", "waiting", 500)]
    ]
    case = {"expr": query, "eval_time": "0m", "exp_samples": [{"labels": "{}", "value": 42}]}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [case]}
    (tmp_path / "test.yaml").write_text(yaml.safe_dump({"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")
