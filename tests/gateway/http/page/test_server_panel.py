"""What the page says of the server, in Chromium."""

import re
import time

import pytest
from playwright.sync_api import expect

from tests.gateway.http.page.browsing import PHONE, box, button, chat, does_not_see, pixels, sees, sees_state, send
from tests.gateway.http.page.mock_server import member, model

pytestmark = pytest.mark.slow

BLAME = re.compile("none ready|left")


def plot(page, title):
    return page.get_by_role("figure").filter(has_text=title)


def is_green(color):
    red, green, _ = color
    return green - red > 50


def green_columns(image):
    return [x for x in range(image.width) if any(is_green(image.getpixel((x, y))) for y in range(image.height))]


def start_load(server):
    server.load = {"running": 3, "waiting": 7, "blocks": {"used": 25, "cached": 10, "total": 100}}
    server.models[0]["members"][3]["running"] = 3

    def metrics():
        seconds = time.monotonic()
        return {
            "generation_tokens_total": 140 * seconds,
            "time_to_first_token_seconds_sum": 0.25 * seconds,
            "time_to_first_token_seconds_count": seconds,
            "inter_token_latency_seconds_sum": 0.03 * seconds,
            "inter_token_latency_seconds_count": seconds,
        }

    server.metrics = metrics


def test_before_a_key_nothing_is_called_missing_and_the_key_lasts_through_a_reload(open_page, server):
    server.key = "secret"
    page = open_page(server.url)
    sees_state(page, "Key needed")
    sees(page, "This server needs an API key")
    does_not_see(page, BLAME, within="aside")
    page.keyboard.type("wrong\n")
    sees(page, "That API key was refused")
    page.keyboard.type("secret\n")
    sees_state(page, "Serving")
    expect(box(page)).to_be_focused()

    page.reload()
    sees_state(page, "Serving")
    chat(page, server, "Hello", "Hi")
    button(page, "Settings").click()
    button(page, "Forget the key").click()
    sees_state(page, "Key needed")


@pytest.mark.parametrize(
    ("leave", "come_back", "cause"),
    [
        (lambda server: server.stop(), lambda server: server.start(), "cannot be reached"),
        (lambda server: server.answering.clear(), lambda server: server.answering.set(), "does not answer"),
        (
            lambda server: setattr(server, "proxy_status", 502),
            lambda server: setattr(server, "proxy_status", None),
            "HTTP 502",
        ),
    ],
    ids=["stopped", "hanging", "502"],
)
def test_an_absent_server_reads_as_away_with_dim_figures_and_a_gap(page, server, leave, come_back, cause):
    start_load(server)
    sees(page, "3 running")
    page.wait_for_timeout(1200)
    assert green_columns(pixels(page, page.locator("aside")))

    leave(server)
    sees_state(page, "Away")
    sees(page, cause, within="main")
    sees(page, "These figures are from")
    sees(page, "3 running")
    dimmed = pixels(page, page.locator("#figures"))
    assert not green_columns(dimmed)
    assert dimmed.convert("L").getextrema()[0] > 100  # the darkest text

    page.wait_for_timeout(2000)
    come_back(server)
    sees_state(page, "Serving")
    does_not_see(page, "The server is away")
    page.wait_for_timeout(1200)
    columns = green_columns(pixels(page, plot(page, "Throughput").locator("svg")))
    num_empty_columns = columns[-1] - columns[0] + 1 - len(columns)
    assert num_empty_columns > 10


def test_a_message_to_an_absent_server_stays_in_the_box_on_a_phone(open_page, server):
    page = open_page(server.url, PHONE)
    sees_state(page, "Serving")
    server.proxy_status = 502
    send(page, "Hello")
    sees(page, "No reply: a proxy or the server answered with HTTP 502")
    server.stop()
    button(page, "Try again").click()
    sees(page, "No reply: the server cannot be reached")
    sees_state(page, "Away")
    expect(box(page)).to_have_value("Hello")


def test_a_drain_and_a_proxys_own_page_do_not_read_as_serving(page, server):
    server.is_draining = True
    sees_state(page, "Stopping")
    server.proxy_status = 200
    sees_state(page, "Away")


@pytest.mark.parametrize("is_outage_seen", [True, False])
def test_after_a_schedulers_restart_only_the_scheduler_has_left(page, server, is_outage_seen):
    (served,) = server.models
    others = [{**each, "id": f"new-{each['id']}"} for each in served["members"] if each["role"] != "scheduler"]
    if is_outage_seen:
        served.update(members=[], serving=False, cause="there is no scheduler")
        sees_state(page, "Not serving")
        sees(page, "there is no scheduler", within="main")
        expect(page.locator("aside").get_by_text("none ready")).to_have_count(1)
        expect(page.locator("aside").get_by_text("unknown")).to_have_count(3)

    served.update(members=[member("scheduler", 200), others[0]], serving=False, cause="there is no tokenizer")
    sees(page, "joining")
    expect(page.locator("aside").get_by_text(BLAME)).to_have_count(1)
    served.update(members=[member("scheduler", 200), *others], serving=True)
    sees_state(page, "Serving")
    expect(page.locator("aside").get_by_text(BLAME)).to_have_count(1)
    sees(page, "left pid 102")


def test_each_model_has_its_pipeline_with_phases_and_lost_workers(open_page, server):
    second = model("large", first_pid=200)
    second["members"].append(member("worker", 300, phase="prefill"))
    server.models.append(second)
    page = open_page(server.url, {"viewport": {"width": 1280, "height": 1100}})
    sees(page, "idle · prefill pid 300", within="section:has(h2:has-text('large'))")
    members = [each for each in second["members"] if each["role"] != "worker"]
    second.update(members=members, serving=False, cause="there is no worker")
    sees_state(page, "Partly serving")
    for text in ("left pid 300", "none ready"):
        sees(page, text, within="section:has(h2:has-text('large'))")
    does_not_see(page, BLAME, within="section:has(h2:has-text('small'))")


def test_plots_have_units_axes_and_a_zero_and_the_cache_runs_to_100_percent(page, server):
    sees(page, re.compile("^0$"), within="figure:has-text('Throughput') .readings")
    start_load(server)
    expected = {
        "Throughput": ["tokens/s"],
        "Time to first token": ["ms", "250"],
        "Time between tokens": ["ms", "30"],
        "Queue": ["requests", "3 running", "7 waiting", "8"],
        "KV cache": ["25% used", "10% cached", "100", "50"],
    }
    for title, texts in expected.items():
        for text in (*texts, "0", "now"):
            sees(page, re.compile(f"^{text}$"), within=f"figure:has-text('{title}')")

    page.wait_for_timeout(2000)
    cache = pixels(page, plot(page, "KV cache").locator("svg"))
    rows = [y for y in range(cache.height) if is_green(cache.getpixel((cache.width - 2, y)))]
    assert 1 - rows[0] / cache.height == pytest.approx(0.25, abs=0.05)
