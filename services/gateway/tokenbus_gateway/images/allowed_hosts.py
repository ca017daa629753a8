"""Which URLs the gateway may download images from."""

from collections.abc import Iterable

from yarl import URL

from tokenbus_common.images.hosts import parse_hosts
from tokenbus_gateway.images.limits import ImageError

MAX_URL_CHARS = 8192
MAX_HOST_CHARS = 253  # that an error quotes
SCHEMES = ("http", "https")


class AllowedHosts:
    """The values of --allowed-media-domains. Each is an exact host name or address, on any port."""

    def __init__(self, values: Iterable[str]) -> None:
        self._hosts = parse_hosts(values)

    def check(self, text: str, base: URL | None = None) -> URL:
        """The URL to request, which is relative to `base` after a redirect. Raises ImageError."""
        if len(text) > MAX_URL_CHARS:
            raise ImageError(f"it is no data: URL, and other URLs have a limit of {MAX_URL_CHARS} characters")
        try:
            url = base.join(URL(text.strip())) if base else URL(text.strip())
        except ValueError:
            raise ImageError("its URL is not valid") from None
        if url.scheme not in SCHEMES or not url.raw_host:
            raise ImageError("its URL must begin with data:, http:// or https://")
        if url.raw_host.rstrip(".") not in self._hosts:
            host = url.raw_host[:MAX_HOST_CHARS]
            raise ImageError(f"the host {host} is not in --allowed-media-domains; send the file as a data: URL")
        if url.raw_user or url.raw_password:
            raise ImageError("its URL may not have a user or a password")
        return url
