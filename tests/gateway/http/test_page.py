"""The live page in Chromium."""

import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"
NUM_LETTERS = 1500


def force_a_long_reply_with_markup(route):
    escaped_markup = MARKUP.replace("(", r"\(").replace(")", r"\)")
    structured_outputs = {"regex": f"{escaped_markup}[a-z]{{{NUM_LETTERS}}}"}
    route.continue_(post_data={**route.request.post_data_json, "structured_outputs": structured_outputs})


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
@pytest.mark.slow
def test_the_page_shows_a_lost_worker_finishes_the_reply_and_does_not_render_markup(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu", "--api-key", "key").ready()
    server.http.headers["Authorization"] = "Bearer key"
    expect.set_options(timeout=60_000)

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS).new_page()
        page_errors = []
        page.on("pageerror", lambda error: page_errors.append(error))
        page.route("**/v1/chat/completions", force_a_long_reply_with_markup)
        page.goto(server.url)
        page.get_by_label("API key").fill("key")
        expect(page.locator("#state")).to_have_text("serving")

        (worker_pid,) = server.pids("worker")
        os.kill(worker_pid, signal.SIGSTOP)  # so that the reply cannot be over before the kill
        page.get_by_label("Message").fill(MARKUP)
        page.get_by_role("button").click()
        page.wait_for_function("() => document.querySelector('#log .user')")
        os.kill(worker_pid, signal.SIGKILL)
        expect(page.locator("#worker .departed")).to_contain_text(f"pid {worker_pid}")

        expect(page.get_by_role("button")).to_have_text("Send")
        reply = page.locator("#log .assistant").text_content()
        assert reply.startswith(MARKUP)
        assert len(reply) == len(MARKUP) + NUM_LETTERS
        assert page.locator("img").count() == 0
        until(lambda: page.locator("#throughput path").get_attribute("d"))
        assert page_errors == []
