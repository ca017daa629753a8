"""A pytest plug-in that records each test as it ends, so that a part which runs out of time loses no result."""

import os

import pytest
import torch

from benchmarks.gpu.results import MAX_DETAIL_LENGTH, PartContext, Result


class Recorder:
    """It runs in the process that gathers the reports."""

    def __init__(self, context: PartContext) -> None:
        self._context = context
        self._planned: set[str] = set()
        self._failed: set[str] = set()

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._plan([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        self._plan(ids)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._record(report, seconds=None)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, seconds=round(report.duration, 2))

    def _plan(self, names: list[str]) -> None:
        for name in names:
            if name not in self._planned:
                self._planned.add(name)
                self._context.record(Result(name=name, status="not run"))

    def _record(self, report: pytest.CollectReport | pytest.TestReport, seconds: float | None) -> None:
        if report.nodeid in self._failed:  # The first failure is the cause.
            return
        if report.failed:
            self._failed.add(report.nodeid)
        detail = None if report.passed else report.longreprtext[-MAX_DETAIL_LENGTH:]
        if report.failed:  # The output has the log of a test's server.
            detail = f"{report.capstdout[-MAX_DETAIL_LENGTH:]}{detail}"
        self._context.record(Result(name=report.nodeid, status=report.outcome, seconds=seconds, detail=detail))


class BrokenContextExit:
    """After an illegal access, every CUDA call of the process fails. The worker ends, and xdist starts another."""

    def pytest_runtest_logfinish(self) -> None:
        try:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
                torch.cuda.empty_cache()  # The other workers share the GPU's memory.
        except RuntimeError:
            os._exit(1)


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--part-context", help="a PartContext, as JSON")


def pytest_configure(config: pytest.Config) -> None:
    is_xdist_worker = hasattr(config, "workerinput")
    config.pluginmanager.register(BrokenContextExit() if is_xdist_worker else Recorder(_context_of(config)))


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    pattern = _context_of(config).pattern
    items[:] = [item for item in items if pattern.search(item.nodeid)]


def _context_of(config: pytest.Config) -> PartContext:
    return PartContext.model_validate_json(config.getoption("--part-context"))
