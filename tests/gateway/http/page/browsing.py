"""What a user does on the page, and what a user sees there."""

import io
import shutil

from PIL import Image
from playwright.sync_api import expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
DESKTOP = {"viewport": {"width": 1280, "height": 800}}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}

IS_UNCOVERED = """(node) => {
    const { x, y, width, height } = node.getClientRects()[0];
    return node.contains(document.elementFromPoint(x + width / 2, y + height / 2));
}"""


def in_view(locator):
    """Waits until it is all on the screen with no scrolling, and checks that nothing lies over it."""
    shown = locator.filter(visible=True).first
    expect(shown).to_be_in_viewport(ratio=0.95)
    assert shown.evaluate(IS_UNCOVERED)
    return shown


def sees(page, text, within="body"):
    """The copy of a reply that is meant for screen readers does not count."""
    return in_view(page.locator(within).get_by_text(text).and_(page.locator(":not(.offscreen)")))


def does_not_see(page, text, within="body"):
    matches = page.locator(within).get_by_text(text).and_(page.locator(":not(.offscreen)"))
    expect(matches.filter(visible=True)).to_have_count(0)


def sees_state(page, word):
    expect(page.get_by_role("status")).to_have_text(word)
    in_view(page.get_by_role("status"))


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def box(page):
    return page.get_by_role("textbox", name="Message")


def send(page, text):
    box(page).fill(text)
    button(page, "Send").click()


def chat(page, server, prompt, reply):
    """One whole turn."""
    server.stream().say(reply).finish()
    num_turns = page.locator(".turn").count()
    send(page, prompt)
    expect(page.locator(".reply[aria-busy=false]")).to_have_count(num_turns + 1)


def pixels(page, locator):
    """What the screen shows where the element is."""
    return Image.open(io.BytesIO(page.screenshot(clip=locator.bounding_box()))).convert("RGB")
