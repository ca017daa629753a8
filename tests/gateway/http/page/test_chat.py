"""The page's chat in Chromium: writing, reading, and what happens when a reply fails."""

import re

import pytest
from playwright.sync_api import expect

from tests.gateway.http.page.browsing import PHONE, box, button, chat, does_not_see, in_view, sees, sees_state, send
from tests.gateway.http.page.mock_server import model

pytestmark = pytest.mark.slow

HEBREW = "שלום עולם"
CONTEXT_FULL = (400, "prompt is too long: 90 tokens > 63 maximum", "context_length_exceeded")


def sent_texts(server):
    return [message["content"] for message in server.chat_bodies[-1]["messages"]]


def test_the_picker_offers_only_chat_models_and_the_settings_last_through_a_reload(open_page, server):
    server.models = [model("vectors", "embed"), model("small"), model("large", adapters=["sql"]), model("r", "rerank")]
    page = open_page(server.url)
    picker = in_view(page.get_by_role("combobox", name="Model"))
    expect(picker.get_by_role("option")).to_have_text(["small", "large", "sql"])
    picker.select_option("sql")
    button(page, "Settings").click()
    page.get_by_label("System prompt").fill("Be brief.")
    page.get_by_label("Temperature").press("Home")
    button(page, "Done").click()

    page.reload()
    expect(picker).to_have_value("sql")
    chat(page, server, "Hello", "Hi")
    (body,) = server.chat_bodies
    assert (body["model"], body["temperature"]) == ("sql", 0)
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]


def test_a_server_with_no_chat_model_says_so(open_page, server):
    server.models = [model("vectors", "embed")]
    page = open_page(server.url)
    expect(box(page)).to_have_attribute("placeholder", "This server has no chat model")
    send(page, "Hello")
    sees(page, "only embeddings or reranking")
    expect(box(page)).to_have_value("Hello")


def test_the_keyboard_writes_several_lines_sends_and_stops(page, server):
    server.stream().say("Half a")
    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.keyboard.press("Enter")
    sees(page, "Half a")
    assert sent_texts(server) == ["one\ntwo"]
    page.keyboard.press("Escape")
    sees(page, "You stopped this reply.")
    expect(page.locator("[aria-live]")).to_contain_text("Half a")
    expect(box(page)).to_be_focused()


def test_markdown_is_rendered_and_code_is_copied_while_the_reply_streams(open_page, server):
    page = open_page(server.url, permissions=["clipboard-read", "clipboard-write"])
    server.stream().say("# Title\n\n| a | b |\n|--:|---|\n| 1 | 2 |\n\n```python\nprint('<b>')\n```\n\nMore")
    send(page, "Hello")
    in_view(page.get_by_role("heading", name="Title"))
    expect(in_view(page.get_by_role("cell", name="1"))).to_have_css("text-align", "right")
    in_view(button(page, "Copy code")).click()
    sees(page, "Copied")
    assert page.evaluate("navigator.clipboard.readText()") == "print('<b>')"

    page.evaluate("navigator.clipboard.writeText('')")
    page.evaluate("() => { navigator.clipboard.writeText = undefined }")  # as over plain HTTP
    button(page, "Copy code").click()
    assert page.evaluate("navigator.clipboard.readText()") == "print('<b>')"


def test_the_models_html_is_text_its_images_are_not_loaded_and_its_links_are_safe(page, server):
    markup = "<img src=x onerror=alert(1)>"
    links = f"![a cat]({server.url}cat.png) [run](javascript:alert(1)) [data](data:text/html,x) [local](/status)"
    chat(page, server, "<b>mine</b>", f"{markup}\n\n{links}")
    sees(page, "<b>mine</b>")
    sees(page, markup)
    expect(page.get_by_role("link")).to_have_text(["a cat"])
    expect(page.get_by_role("link")).to_have_attribute("rel", "noopener noreferrer")
    expect(page.locator("main img")).to_have_count(0)
    assert not {"/cat.png", "/x"} & set(server.paths)


def test_reasoning_is_folded_and_the_speed_counts_tokens_not_chunks(page, server):
    stream = server.stream().say(reasoning="Let me think")
    send(page, "Hello")
    fold = sees(page, "Reasoning…")
    does_not_see(page, "Let me think")
    fold.click()
    page.wait_for_timeout(1000)
    stream.say("Four", num_tokens=100).finish()
    speed = sees(page, re.compile(r"101 tokens · [\d.]+ tokens/s")).inner_text()
    assert 10 < float(speed.split()[3]) <= 100
    sees(page, "Let me think")


def test_a_reply_that_comes_all_at_once_has_no_speed(page, server):
    chat(page, server, "Hello", "Hi")
    sees(page, re.compile("^1 token$"))


def test_each_paragraph_takes_its_own_direction(page, server):
    chat(page, server, "Hello", f"Good day\n\n{HEBREW}")
    text_left = """(node) => {
        const range = document.createRange();
        range.selectNodeContents(node);
        return range.getBoundingClientRect().left;
    }"""
    assert sees(page, HEBREW).evaluate(text_left) > sees(page, "Good day").evaluate(text_left) + 400


def test_the_chat_and_the_draft_last_through_a_reload_until_new_chat(page, server):
    chat(page, server, "First", "One")
    server.stream().say("Half a")
    send(page, "Second")
    sees(page, "Half a")
    box(page).fill("Third")
    page.reload()
    for text in ("First", "One", "Half a", "The reply was cut"):
        sees(page, text)
    expect(box(page)).to_have_value("Third")

    button(page, "New chat").click()
    page.reload()
    sees(page, "Ask anything")
    chat(page, server, "Anew", "Yes")
    assert sent_texts(server) == ["Anew"]


def test_new_chat_during_a_reply_leaves_nothing_of_it(page, server):
    server.stream().say("Half a")
    send(page, "First")
    sees(page, "Half a")
    button(page, "New chat").click()
    chat(page, server, "Anew", "Yes")
    does_not_see(page, "Half a")
    assert sent_texts(server) == ["Anew"]


def test_a_refusal_is_in_view_below_a_long_chat_and_the_message_is_still_in_the_box(page, server):
    chat(page, server, "First", "line\n\n" * 80)
    server.refuse(429, "the queue is full", "overloaded")
    send(page, "Second")
    sees(page, "the queue is full")
    expect(box(page)).to_have_value("Second")

    server.stream().say("At last").finish()
    button(page, "Try again").click()
    sees(page, "At last")
    does_not_see(page, "the queue is full")
    assert sent_texts(server).count("Second") == 1


def test_stop_or_a_reload_before_the_first_token_returns_the_message(page, server):
    for interrupt in (button(page, "Stop").click, page.reload):
        server.stream()
        with page.expect_response("**/completions"):
            send(page, "Hello")
        interrupt()
        expect(box(page)).to_have_value("Hello")
        sees(page, "Ask anything")


@pytest.mark.parametrize(
    ("cut", "cause"),
    [
        (lambda stream: stream.fail("there is no worker"), "there is no worker"),
        (lambda stream: stream.break_off(), "the connection to the server was lost"),
        (lambda stream: stream.finish("length"), "it reached the end of the context"),
    ],
    ids=["error", "connection", "length"],
)
def test_a_cut_reply_says_why_and_can_be_retried(page, server, cut, cause):
    cut(server.stream().say("Half a"))
    send(page, "Hello")
    sees(page, f"The reply was cut: {cause}.")

    server.refuse(503, "not yet", "unavailable")
    button(page, "Retry").click()
    sees(page, "not yet")
    sees(page, "Half a")

    server.stream().say("All of it").finish()
    button(page, "Retry").click()
    sees(page, "All of it")
    does_not_see(page, "Half a")
    assert sent_texts(server) == ["Hello"]


def test_a_full_context_offers_to_forget_older_messages_or_to_begin_anew(page, server):
    chat(page, server, "First", "One")
    chat(page, server, "Second", "Two")
    server.refuse(*CONTEXT_FULL)
    send(page, "Third")
    sees(page, "The context is full")
    server.stream().say("Three").finish()
    in_view(button(page, "Forget older messages and go on")).click()
    sees(page, "Three")
    sees(page, "The model no longer sees this")
    assert sent_texts(server) == ["Second", "Two", "Third"]

    server.refuse(*CONTEXT_FULL)
    send(page, "Fourth")
    in_view(button(page, "Start a new chat")).click()
    sees(page, "Ask anything")
    expect(box(page)).to_have_value("Fourth")


def test_a_double_click_on_send_and_enter_during_a_reply_lose_nothing(page, server):
    stream = server.stream().say("Half a")
    box(page).fill("First")
    button(page, "Send").dblclick(delay=60)
    sees(page, "Half a")
    box(page).fill("Second")
    box(page).press("Enter")
    sees(page, "Your message stays in the box")
    stream.say(" and the rest").finish()
    sees(page, "Half a and the rest")
    expect(box(page)).to_have_value("Second")
    assert len(server.chat_bodies) == 1


def test_one_can_scroll_back_while_a_reply_streams(page, server):
    stream = server.stream().say("The start\n\n" + "line\n\n" * 60 + "The middle\n\n")
    send(page, "Hello")
    sees(page, "The middle").hover()
    page.mouse.wheel(0, -5000)
    sees(page, "The start")
    stream.say("line\n\n" * 30 + "Further on\n\n")
    expect(page.get_by_text("Further on")).to_be_attached()
    page.wait_for_timeout(300)
    sees(page, "The start")

    in_view(button(page, "Go to the latest")).click()
    stream.say("line\n\n" * 30 + "The end")
    sees(page, "The end")


def test_on_a_phone_the_chat_comes_first_and_nothing_overflows(open_page, server):
    server.models = [model("an-organisation/a-model-with-a-very-long-name-135M-Instruct")]
    page = open_page(server.url, PHONE)
    sees_state(page, "Serving")
    box(page).press("Enter")
    expect(box(page)).to_have_value("\n")
    server.stream().say(f"{'w' * 200}\n\n```\n{'code ' * 60}\n```")
    send(page, "Hello")
    for name in ("Copy code", "Send", "Stop", "New chat", "Settings", "Server"):
        in_view(button(page, name))
    in_view(page.get_by_role("combobox", name="Model"))
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator("#scroller").evaluate("(node) => node.scrollWidth") == 360

    does_not_see(page, "Throughput")
    button(page, "Server").click()
    sees(page, "Throughput")
    button(page, "Server").click()
    in_view(box(page))
