"""How the gateway serves the page's files."""

import hashlib

from tests.gateway.http.serving import in_event_loop, serve
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.http.routes.page import FILES_BY_PATH, PAGE_FOLDER


@in_event_loop
async def test_the_pages_files_and_no_others_are_served_without_a_key_under_a_strict_policy():
    async with serve(settings=GatewaySettings(api_key=["key"])) as frontend:
        for path, file in FILES_BY_PATH.items():
            response = await frontend.http.get(path)
            assert response.content == file.read_bytes()
            policy = response.headers["Content-Security-Policy"]
            assert policy.startswith("default-src 'none'")
            assert "unsafe" not in policy
        module = await frontend.http.head("/page/chat/chat.js")
        assert module.headers["Content-Type"].startswith("text/javascript")
        assert (await frontend.http.get("/page/other.js")).status_code == 401
        assert (await frontend.http.get("/page/other.js", headers={"x-api-key": "key"})).status_code == 404


def test_the_vendored_library_is_the_one_that_its_licence_names():
    digest = hashlib.sha256((PAGE_FOLDER / "vendor/markdown-it.js").read_bytes()).hexdigest()
    assert digest in (PAGE_FOLDER / "vendor/LICENSE.txt").read_text()
