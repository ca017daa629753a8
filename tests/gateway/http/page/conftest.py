import pytest
from playwright.sync_api import expect, sync_playwright

from tests.gateway.http.page.browsing import CHROMIUM, DESKTOP, OFFLINE_FLAGS
from tests.gateway.http.page.mock_server import MockServer


@pytest.fixture(scope="module")  # Playwright's event loop must be gone before a test of another folder starts its own.
def browser():
    if not CHROMIUM:
        pytest.skip("needs Chromium on the PATH")
    expect.set_options(timeout=15_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE_FLAGS)


@pytest.fixture
def server():
    mock = MockServer()
    yield mock
    mock.stop()


@pytest.fixture
def open_page(browser):
    """Opens a URL in a new profile. A script's error, or a breach of the Content-Security-Policy, fails the test."""
    contexts = []
    errors = []

    def on_console(message):
        if "Content Security Policy" in message.text:
            errors.append(message.text)

    def open_url(url, device=DESKTOP, **options):
        contexts.append(browser.new_context(**device, **options))
        page = contexts[-1].new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", on_console)
        page.goto(url)
        return page

    yield open_url
    for context in contexts:
        context.close()
    assert errors == []


@pytest.fixture
def page(open_page, server):
    """The mock server's page, once it has listed the models."""
    page = open_page(server.url)
    expect(page.get_by_role("combobox", name="Model")).to_be_visible()
    return page
