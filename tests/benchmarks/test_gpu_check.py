"""`make gpu-check`, rehearsed on the CPU. `make test-slow` rehearses all of it, under Triton's interpreter."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch

from benchmarks.gpu import checks
from benchmarks.gpu.deployments import DEPLOYMENTS
from benchmarks.gpu.loads import choose_deployments
from benchmarks.gpu.parts import PARTS, TOTAL_SECONDS, time_limit
from benchmarks.gpu.process import run_in_session
from benchmarks.gpu.report import PartReport, Report
from benchmarks.gpu.results import Figure, PartContext, Result
from tests.models import save_tiny_model
from tests.servers import is_alive
from tests.system import served_checks
from tokenbus_worker.models import FAMILIES

ROOT = Path(__file__).parents[2]
ALL_DEPLOYMENTS = [deployment for deployments in DEPLOYMENTS.values() for deployment in deployments]
PLANTED_TESTS = """
import os, pytest
pytestmark = getattr(pytest.mark, "gpu")
def test_fails(): assert 1 + 1 == 3
def test_passes(): assert True
def test_skips(): pytest.skip("no such card")
def test_does_not_match(): assert False
def test_ends_its_process(): os._exit(1)
def test_is_never_reached(): assert True
"""


def gpu_check(folder, *arguments):
    """Runs in `folder`, on one core. Returns the finished process and its report."""
    command = [sys.executable, "-m", "benchmarks.gpu", "--report", "report.json", *arguments]
    process = subprocess.run(
        [*command, "--jobs", "1"],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    return process, json.loads((folder / "report.json").read_text())


def statuses(part):
    return {result["name"].rpartition("::")[2]: result["status"] for result in part["results"]}


def test_a_rehearsal_goes_on_after_a_failure_and_reports_what_did_not_run(tmp_path):
    (tmp_path / "tests").mkdir()
    (tmp_path / "tests/test_planted.py").write_text(f"{PLANTED_TESTS}# pytest.{checks.MARKER}")
    (tmp_path / "wheels").mkdir()
    (tmp_path / "wheels/commit").write_text("abc123\n")
    match = "ceilings|test_(?!does_not|planted)|^llama-8b/"
    parts = ["ceilings", "kernels", "dense"]
    process, report = gpu_check(tmp_path, "--rehearse", "cpu", "--match", match, "--parts", *parts)

    assert process.returncode == 1
    assert (report["format_version"], report["commit"], report["passed"]) == (1, "abc123", False)
    assert report["versions"]["torch"] == torch.__version__
    assert [report["parts"][name]["status"] for name in parts] == ["passed", "failed", "passed"], process.stdout
    assert statuses(report["parts"]["kernels"]) == {
        "test_fails": "failed",
        "test_passes": "passed",
        "test_skips": "skipped",
        "test_ends_its_process": "not run",
        "test_is_never_reached": "not run",
    }
    assert "assert (1 + 1) == 3" in report["parts"]["kernels"]["results"][0]["detail"]
    figures = {result["name"]: result["figure"] for result in report["parts"]["dense"]["results"]}
    assert figures["llama-8b/one-stream"]["aim"] == 170
    long, short = figures["llama-8b/one-long-context"], figures["llama-8b/short-contexts"]
    assert (long["cost"] is not None) == bool(long["value"] and short["value"])
    for text in ("test_fails", "ceilings/copy", "llama-8b/256-requests", "rehearsal"):
        assert text in process.stdout


def test_parts_that_the_time_does_not_reach_are_reported_as_not_run(tmp_path):
    process, report = gpu_check(tmp_path, "--rehearse", "cpu", "--started", "0")
    assert process.returncode == 1
    assert {name: part["status"] for name, part in report["parts"].items()} == dict.fromkeys(PARTS, "not run")


def test_the_checks_of_a_server_pass_on_the_cpu_backend_and_fail_for_another_model(processes, tmp_path):
    folder = save_tiny_model(tmp_path / "model")
    server = processes.gateway("serve", folder, "--device", "cpu", "--dtype", "float32", "--threads", 1).ready()
    served_checks.assert_same_bits_alone_batched_cached_and_scored(server, [3, 40], num_tokens=4)
    served_checks.assert_logprobs_match_reference(server, folder, torch.bfloat16, [3, 40], num_tokens=16)
    other_folder = save_tiny_model(tmp_path / "other", rope_parameters={"rope_type": "default", "rope_theta": 5000.0})
    with pytest.raises(AssertionError):
        served_checks.assert_logprobs_match_reference(server, other_folder, torch.bfloat16, [3, 40], num_tokens=16)
    served_checks.assert_same_text_after_a_kill(server, num_tokens=800)


@pytest.mark.parametrize(("ending", "exit_status"), [("sys.exit(3)", 3), ("time.sleep(600)", None)])
def test_no_process_outlives_its_part(tmp_path, ending, exit_status):
    """The child has a process group of its own, as a server's have."""
    start_child = "print(subprocess.Popen(['sleep', '600'], process_group=0).pid, flush=True)"
    command = [sys.executable, "-S", "-c", f"import subprocess, sys, time; {start_child}; {ending}"]
    assert run_in_session(command, os.environ, tmp_path / "log", seconds=60 if exit_status else 2) == exit_status
    pid = int((tmp_path / "log").read_text())
    assert not psutil.pid_exists(pid) or not is_alive(psutil.Process(pid))


def test_the_budgets_fit_in_the_whole_and_no_part_may_pass_it():
    assert sum(part.budget_seconds for part in PARTS.values()) <= TOTAL_SECONDS < 8 * 60
    assert 60 < time_limit("dense", list(PARTS), TOTAL_SECONDS, seconds_left=400) < 120
    assert time_limit("dense", list(PARTS), TOTAL_SECONDS, seconds_left=5) == 5
    assert time_limit("dense", ["dense"], TOTAL_SECONDS, seconds_left=400) == 400


@pytest.mark.parametrize(("unit", "baseline", "value"), [("tokens/s", 125, 100), ("ms", 100, 125)])
def test_a_cost_is_the_time_over_the_baselines(unit, baseline, value):
    def part(name, value, **fields):
        figure = Figure(value=value, unit=unit, samples=[value], **fields)
        return PartReport(status="passed", results=[Result(name=name, status="passed", figure=figure)])

    report = Report.begin(["first", "second"], match="", rehearsal_backend="cpu")
    report.add_part("first", part("plain", baseline))
    report.add_part("second", part("deterministic", value, baseline="plain"))
    assert report.parts["second"].results[0].figure.cost == 0.25
    assert report.passed


def test_every_server_is_in_a_part_and_every_baseline_is_measured():
    assert {name for name, part in PARTS.items() if part.module.endswith(".loads")} == {"compile", *DEPLOYMENTS}
    timings = {each.result_name(timing): timing for each in ALL_DEPLOYMENTS for timing in each.timings}
    assert {timing.baseline for timing in timings.values()} - {None} <= timings.keys()


def test_the_compile_part_has_every_server_with_every_kind_of_layer(tmp_path):
    context = PartContext(part="compile", folder=tmp_path, pattern=re.compile(""), num_jobs=1, rehearsal_backend=None)
    for shallow, whole in zip(choose_deployments(context), ALL_DEPLOYMENTS, strict=True):
        config = FAMILIES[shallow.shape["model_type"]].model_validate(shallow.shape)
        assert (config.num_hidden_layers, config.hidden_size) == (2, whole.shape["hidden_size"])
        assert set(shallow.shape.get("layer_types", [])) == set(whole.shape.get("layer_types", []))
        assert (shallow.extra_flags, shallow.timings) == (whole.extra_flags, ())


@pytest.mark.slow
def test_the_parts_find_every_file_in_which_pytest_finds_a_gpu_test(monkeypatch):
    monkeypatch.chdir(ROOT)
    listing = subprocess.check_output([sys.executable, "-m", "pytest", "-q", "--collect-only", "-m", "gpu"], text=True)
    files = {Path(line.partition("::")[0]) for line in listing.splitlines() if "::" in line}
    assert files
    assert files <= {*checks.find_gpu_tests("kernels"), *checks.find_gpu_tests("served")}
