"""The page of a real `tokenbus serve`, in Chromium."""

import os
import re
import signal

import pytest
from playwright.sync_api import expect

from tests.gateway.http.page.browsing import button, sees, sees_state, send

MARKUP = "<img src=x onerror=alert(1)>"
NUM_LETTERS = 1500


def force_a_long_reply_with_markup(route):
    escaped_markup = MARKUP.replace("(", r"\(").replace(")", r"\)")
    structured_outputs = {"regex": f"{escaped_markup}[a-z]{{{NUM_LETTERS}}}"}
    route.continue_(post_data={**route.request.post_data_json, "structured_outputs": structured_outputs})


@pytest.mark.slow
def test_the_page_outlasts_a_worker_and_a_scheduler_and_shows_the_servers_end(open_page, processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu", "--api-key", "key").ready()
    server.http.headers["Authorization"] = "Bearer key"
    expect.set_options(timeout=60_000)

    page = open_page(server.url)
    page.route("**/v1/chat/completions", force_a_long_reply_with_markup)
    page.get_by_label("API key").fill("key")
    button(page, "Use key").click()
    sees_state(page, "Serving")

    (worker_pid,) = server.pids("worker")
    os.kill(worker_pid, signal.SIGSTOP)  # so that the reply cannot be over before the kill
    send(page, "Hello")
    sees(page, "Hello")
    os.kill(worker_pid, signal.SIGKILL)
    sees(page, f"left pid {worker_pid}")

    expect(button(page, "Retry")).to_be_visible()
    sees(page, re.compile(r"\d+ tokens · [\d.]+ tokens/s"))
    reply = page.locator(".answer").inner_text()
    assert reply.startswith(MARKUP)
    assert len(reply) == len(MARKUP) + NUM_LETTERS
    expect(page.locator("main img")).to_have_count(0)

    healthy_pids = [member["pid"] for member in server.status()["members"] if member["role"] != "scheduler"]
    (scheduler_pid,) = server.pids("scheduler")
    os.kill(scheduler_pid, signal.SIGKILL)
    sees(page, f"left pid {scheduler_pid}")
    sees_state(page, "Serving")
    for pid in healthy_pids:
        sees(page, f"idle pid {pid}")

    server.process.terminate()
    sees_state(page, "Away")
