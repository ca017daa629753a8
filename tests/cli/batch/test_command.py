"""`tokenbus run-batch` as a process."""

import asyncio
import os
import signal
import subprocess

import pytest

from tests.cli.batch.jobs import EchoServer, line_for, read_results, write_lines
from tests.servers import COMMAND, until


def run_batch(*arguments):
    command = [*COMMAND, "run-batch", *map(str, arguments)]
    env = {name: value for name, value in os.environ.items() if not name.startswith("TOKENBUS_WEIGHT_CACHE")}
    return subprocess.run(
        command, env=env if "--url" in arguments else None, capture_output=True, text=True, timeout=240
    )


def run_against(server, jobs, output, *flags):
    async def scenario():
        async with server.running() as url:
            return await asyncio.to_thread(run_batch, jobs, "--output", output, "--url", url, *flags)

    return asyncio.run(scenario())


@pytest.mark.parametrize(
    ("stop", "exit_status", "sigint_handler"),
    [("kill", -9, signal.SIG_DFL), ("terminate", 130, signal.SIG_DFL), ("terminate", 130, signal.SIG_IGN)],
    ids=["killed", "terminated", "terminated in the background"],
)
def test_a_stopped_run_goes_on_with_the_rows_that_are_left(
    processes, tmp_path, request, stop, exit_status, sigint_handler
):
    usual_handler = signal.signal(signal.SIGINT, sigint_handler)  # The child inherits it.
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual_handler))
    jobs = write_lines(tmp_path / "jobs", map(line_for, range(10)))
    output = tmp_path / "results"
    server = EchoServer(faults={"text 4": ["hang"]})

    def run_and_stop(url):
        process = processes.start("run-batch", jobs, "--output", output, "--url", url)
        until(lambda: output.exists() and output.read_text().count("\n") == 9)
        getattr(process, stop)()
        return process.wait(60)

    async def scenario():
        async with server.running() as url:
            return await asyncio.to_thread(run_and_stop, url)

    assert asyncio.run(scenario()) == exit_status
    rerun = run_against(server, jobs, output)
    assert (rerun.returncode, rerun.stderr) == (0, "tokenbus: 10 of 10 rows are done (9 by earlier runs)\n")
    assert sorted(result["custom_id"] for result in read_results(output)) == list(range(10))
    assert set(server.answered.values()) == {1}


def test_every_failed_row_has_one_result_until_it_is_retried(tmp_path):
    lines = [line_for("good"), line_for("refused"), "not json", line_for("good")]
    jobs = write_lines(tmp_path / "jobs", lines)
    output = tmp_path / "results"
    server = EchoServer(faults={"text refused": [400]})

    assert run_against(server, jobs, output).returncode == 3
    results = read_results(output)
    assert {result["error"]["line"]: result["error"]["code"] for result in results if result["error"]} == {
        3: "invalid_json_line",
        4: "duplicate_custom_id",
    }
    statuses = {result["custom_id"]: result["response"]["status_code"] for result in results if result["response"]}
    assert statuses == {"good": 200, "refused": 400}

    assert run_against(server, jobs, output).returncode == 3
    assert read_results(output) == results

    write_lines(jobs, [line_for("good", body={"prompt": "edited"}), line_for("refused")])
    retry = run_against(server, jobs, output, "--retry-failed")
    assert retry.returncode == 0
    assert "have changed" in retry.stderr
    assert [result["custom_id"] for result in read_results(output)] == ["good", "refused"]
    assert server.answered == {"text good": 1, "text refused": 1}


@pytest.mark.slow
def test_a_model_is_served_for_the_run_with_its_flags(tiny_model, tmp_path):
    from openai.types.chat import ChatCompletion

    body = {"model": "mine", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 3, "ignore_eos": True}
    jobs = write_lines(tmp_path / "jobs", [line_for("a", url="/v1/chat/completions", body=body)])
    flags = ["--model", tiny_model, "--served-model-name", "mine", "--device", "cpu", "--kv-cache-tokens", 4096]
    run = run_batch(jobs, "--output", tmp_path / "results", *flags)
    assert run.returncode == 0, run.stderr
    (result,) = read_results(tmp_path / "results")
    assert ChatCompletion.model_validate(result["response"]["body"]).usage.completion_tokens == 3


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("{jobs} --output {jobs}.out", "either --url"),
        ("{jobs} --output {jobs} --model any", "must not be the input"),
        ("{jobs}.missing --output {jobs}.out --model any", "cannot read"),
        ("{jobs} --output {jobs}.out --model any", "no request in OpenAI's batch format; line 1: it needs a custom_id"),
    ],
)
def test_a_wrong_command_ends_with_one_message(processes, tmp_path, arguments, cause):
    jobs = write_lines(tmp_path / "jobs", ['{"prompt": "a"}'])
    assert cause in processes.failure("run-batch", *arguments.format(jobs=jobs).split())
