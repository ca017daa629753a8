"""The live page in Chromium."""

import os
import shutil
import signal

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.servers import until

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium on the PATH")
def test_a_worker_is_seen_to_leave_while_the_reply_goes_on_and_text_stays_text(processes, tiny_model):
    server = processes.gateway("serve", tiny_model, "--device", "cpu", "--api-key", "key").ready()
    server.http.headers["Authorization"] = "Bearer key"
    expect.set_options(timeout=60_000)

    def with_a_long_reply_of_markup(route):
        structure = {"regex": MARKUP.replace("(", r"\(").replace(")", r"\)") + "[a-z]{1500}"}
        route.continue_(post_data={**route.request_id.post_data_json, "structured_outputs": structure})

    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=CHROMIUM, args=QUIET).new_page(), []
        page.on("pageerror", lambda error: errors.append(error))
        page.route("**/v1/chat/completions", with_a_long_reply_of_markup)
        page.goto(server.url)
        page.get_by_label("API key").fill("key")
        expect(page.locator("#state")).to_have_text("serving")
        (worker,) = server.pids("worker")
        os.kill(worker, signal.SIGSTOP)  # so that the reply cannot be over before the kill
        page.get_by_label("Message").fill(MARKUP)
        page.get_by_role("button").click()
        page.wait_for_function("() => document.querySelector('#log .user')")
        os.kill(worker, signal.SIGKILL)
        expect(page.locator("#worker .gone")).to_contain_text(f"pid {worker}")
        expect(page.get_by_role("button")).to_have_text("Send")
        reply = page.locator("#log .assistant").text_content()
        assert (reply[: len(MARKUP)], len(reply), page.locator("img").count()) == (MARKUP, len(MARKUP) + 1500, 0)
        until(lambda: page.locator("#throughput path").get_attribute("d"))
        assert errors == []
