"""Downloads from a server of the test's own. It is allowed as 127.0.0.1, and not as localhost."""

import asyncio
import gzip
from contextlib import asynccontextmanager

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.gateway.fakes import AnsweringTable, sdk_port
from tests.gateway.http.serving import in_event_loop, until
from tests.gateway.images.examples import BLUE, CHAT, RED, about, digest_url, refusal, serve_vision, urls_of
from tokenbus import AsyncClient, InvalidRequestError
from tokenbus_common.settings import GatewaySettings
from tokenbus_gateway.images import limits, loader
from tokenbus_gateway.images.allowed_hosts import AllowedHosts

ALLOWED = {"allowed_media_domains": ("images.invalid, 127.0.0.1",)}


class Host:
    def __init__(self):
        self.url = ""
        self.file = RED
        self.requests = []
        self.num_stalled = 0

    async def answer(self, request):
        self.requests.append(request)
        redirects = {"/moved": "/cat", "/loop": "/loop", "/away": f"http://localhost:{request.url.port}/cat"}
        match request.path:
            case "/cat":
                return web.Response(body=self.file)
            case "/gzip":
                return web.Response(body=gzip.compress(RED), headers={"Content-Encoding": "gzip"})
            case "/endless":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(RED)
                    await asyncio.sleep(0.001)
            case "/stalled":
                self.num_stalled += 1
                try:
                    await asyncio.Event().wait()
                finally:
                    self.num_stalled -= 1
        if request.path in redirects:
            return web.Response(status=302, headers={"Location": redirects[request.path]})
        return web.Response(status=404)


@asynccontextmanager
async def image_host():
    host = Host()
    async with RawTestServer(host.answer, host="127.0.0.1") as server:
        host.url = f"http://127.0.0.1:{server.port}"
        yield host


@in_event_loop
async def test_a_url_is_downloaded_once_for_all_choices_with_no_proxy_and_no_credentials(monkeypatch, tmp_path):
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login user password secret")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    async with image_host() as host, image_host() as proxy, serve_vision(**ALLOWED) as frontend:
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        request, _ = await frontend.converted(CHAT, {"messages": about(*[f"{host.url}/moved"] * 2), "n": 3})
    assert urls_of(request) == [digest_url(RED)] * 2
    assert [request.path for request in host.requests] == ["/moved", "/cat"]
    assert not any("Authorization" in request.headers for request in host.requests)
    assert not proxy.requests


@in_event_loop
async def test_a_download_that_breaks_a_rule_fails_its_request(monkeypatch):
    monkeypatch.setattr(limits, "MAX_IMAGE_BYTES", len(RED) - 1)
    causes = {
        "/away": "after a redirect, the host localhost is not in --allowed-media-domains",
        "/loop": "redirects more than",
        "/gzip": "Content-Encoding",
        "/missing": "status 404",
        "/endless": "larger than",
        "/cat": "larger than",
    }
    async with image_host() as host, serve_vision(**ALLOWED) as frontend:
        for path, cause in causes.items():
            assert cause in await refusal(frontend, about(host.url + path))
        assert [request.path for request in host.requests].count("/cat") == 1
        monkeypatch.setattr(loader, "DOWNLOAD_SECONDS", 0.05)
        assert "took longer" in await refusal(frontend, about(f"{host.url}/stalled"))


@in_event_loop
async def test_a_download_counts_as_an_open_request_and_ends_with_it():
    async with image_host() as host, serve_vision(**ALLOWED, max_concurrent_requests_per_key=1) as frontend:
        post = asyncio.create_task(frontend.http.post(CHAT, json={"messages": about(f"{host.url}/stalled")}))
        await until(lambda: host.num_stalled)
        assert (await frontend.http.post(CHAT, json={"messages": about()})).status_code == 429
        post.cancel()
        await until(lambda: not host.num_stalled)
        await frontend.converted(CHAT, {"messages": about(f"{host.url}/cat")})


@pytest.mark.parametrize("later_file", [RED, BLUE], ids=["the same", "another"])
@in_event_loop
async def test_the_sdk_continues_a_reply_only_about_the_same_file(later_file):
    first, second = (AnsweringTable(finishes, GatewaySettings(**ALLOWED)) for finishes in (False, True))
    first.take_images(1)
    second.take_images(1)
    async with image_host() as host, sdk_port(second) as second_address:
        async with sdk_port(first) as first_address:
            client = AsyncClient([first_address, second_address])
            stream = client.stream_chat(about(f"{host.url}/cat"))
            await anext(stream)
            host.file = later_file
        async with client:
            if later_file == RED:
                assert (await anext(stream)).finish_reason
            else:
                with pytest.raises(InvalidRequestError, match="another file"):
                    await anext(stream)


@pytest.mark.parametrize("value", ["*.b.invalid", "https://c.invalid", "a.invalid,d.invalid:80"])
def test_a_value_that_is_no_host_name_is_a_wrong_setting(value):
    with pytest.raises(ValueError, match="no scheme, port or wildcard"):
        GatewaySettings(allowed_media_domains=(value,))


def test_only_exact_hosts_are_allowed():
    """No request is sent here."""
    hosts = AllowedHosts(["A.invalid", "b.invalid,[::1]"])
    for url in ("https://a.invalid/x", "HTTP://A.INVALID.:8080/x", "http://[::1]:80/x"):
        hosts.check(url)
    refused = ["x.a.invalid", "a.invalid.x.invalid", "a.invalid@x.invalid", "u:p@a.invalid", "x.b.invalid", "c.invalid"]
    for authority in [*refused, "d.invalid", "a.invalid:x", "["]:
        with pytest.raises(limits.ImageError):
            hosts.check(f"http://{authority}/x")
