"""The PromQL queries of the alert rules and the dashboard, and what they ask of a gateway."""

import json
import re
from pathlib import Path
from typing import get_args

import yaml
from prometheus_client.parser import text_string_to_metric_families

from tokenbus_common.errors import ErrorCode

MONITORING = Path(__file__).parents[2] / "deploy/monitoring"
SCRAPE_LABELS = {"namespace", "job", "instance"}  # Prometheus adds these.


def alert_queries():
    groups = yaml.safe_load((MONITORING / "alerts.yaml").read_text())["groups"]
    return {rule["alert"]: rule["expr"] for group in groups for rule in group["rules"]}


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    return [target["expr"].replace("$__rate_interval", "5m") for panel in panels for target in panel["targets"]]


def unexposed_names(query, metrics_text):
    """The metrics, labels and fixed values of labels that the query names, and that /metrics lacks."""
    samples = [sample for family in text_string_to_metric_families(metrics_text) for sample in family.samples]
    groupings = " ".join(re.findall(r"\bby \((.*?)\)", query))
    missing = set()
    for metric, selector in re.findall(r"(tokenbus_\w+)(?:\{(.*?)\})?", query):
        pairs = {pair for sample in samples if sample.name == metric for pair in sample.labels.items()}
        if not any(sample.name == metric for sample in samples):
            missing.add(metric)
        matchers = re.findall(r'(\w+)=~?"(.*?)"', selector)
        labels = {label for label, _ in matchers} | set(re.findall(r"\w+", groupings))
        missing |= labels - {label for label, _ in pairs} - SCRAPE_LABELS
        pairs |= {("outcome", code) for code in get_args(ErrorCode)}  # An outcome has a series once it has occurred.
        for label, pattern in matchers:
            if label not in SCRAPE_LABELS and not pattern.startswith("$"):
                missing |= {value for value in pattern.split("|") if (label, value) not in pairs}
    return missing
