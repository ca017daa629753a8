"""Downloads one image over HTTP, from an allowed host."""

from collections.abc import AsyncGenerator
from http import HTTPStatus

import aiohttp
from yarl import URL

from tokenbus_gateway.images.allowed_hosts import AllowedHosts
from tokenbus_gateway.images.limits import ImageError, check_sizes

MAX_REDIRECTS = 5
REDIRECT_STATUSES = (301, 302, 303, 307, 308)
# Images are compressed already, and a body that is never inflated cannot be a decompression bomb.
HEADERS = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": "tokenbus"}


async def download(text: str, allowed_hosts: AllowedHosts) -> AsyncGenerator[bytes, None]:
    """The file's bytes as they arrive. The caller limits their number and the time. Raises ImageError."""
    url = allowed_hosts.check(text)
    # A session of its own shares nothing with other requests. Without `trust_env` it reads no proxy and no netrc.
    session = aiohttp.ClientSession(
        headers=HEADERS,
        cookie_jar=aiohttp.DummyCookieJar(),
        timeout=aiohttp.ClientTimeout(total=None),
        auto_decompress=False,
        trust_env=False,
    )
    try:
        async with session:
            for _ in range(MAX_REDIRECTS + 1):
                async with session.get(url, allow_redirects=False) as response:
                    if response.status in REDIRECT_STATUSES and "Location" in response.headers:
                        url = _redirect_target(response.headers["Location"], url, allowed_hosts)
                        continue
                    _check_response(response)
                    async for chunk in response.content.iter_any():
                        yield chunk
                    return
    except aiohttp.ClientSSLError:
        raise ImageError(f"the TLS handshake with {url.raw_host} failed") from None
    except aiohttp.ClientConnectorError:
        raise ImageError(f"cannot connect to {url.raw_host}") from None
    except aiohttp.ClientError:
        raise ImageError(f"the download from {url.raw_host} broke off") from None
    raise ImageError(f"its URL redirects more than the limit of {MAX_REDIRECTS} times")


def _redirect_target(location: str, base: URL, allowed_hosts: AllowedHosts) -> URL:
    try:
        return allowed_hosts.check(location, base)
    except ImageError as error:
        raise ImageError(f"after a redirect, {error}") from None


def _check_response(response: aiohttp.ClientResponse) -> None:
    host = response.url.raw_host
    if response.status != HTTPStatus.OK:
        raise ImageError(f"{host} answers with the status {response.status}")
    if response.headers.get("Content-Encoding", "identity").lower() != "identity":
        raise ImageError(f"{host} sends it with a Content-Encoding, which is not supported")
    num_declared_bytes = response.content_length or 0
    check_sizes(num_declared_bytes, num_declared_bytes)
