"""The flags that say where and how the rows are sent."""

from typing import Annotated
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from tokenbus.batch import DEFAULT_MAX_CONCURRENCY
from tokenbus_common.settings import Seconds, Settings


class SendSettings(Settings):
    url: str | None = None
    """A running OpenAI-compatible server, such as http://127.0.0.1:8000."""
    api_key: Annotated[str | None, Field(repr=False)] = None
    """The key for --url."""
    max_concurrency: Annotated[int, Field(ge=1, le=16384)] = DEFAULT_MAX_CONCURRENCY
    """The most open requests. Fewer are kept open while the server is full."""
    request_timeout: Seconds = 3600.0
    """Seconds after which a request is cancelled, and its row fails."""
    reconnect_timeout: Annotated[float, Field(ge=0, le=86400)] = 60.0
    """Seconds to wait for a server that is absent, before the run stops."""

    @field_validator("url")
    @classmethod
    def _to_root_url(cls, url: str | None) -> str | None:
        """A row's url begins with /v1, which the base URL of an OpenAI client ends with."""
        if url is None:
            return None
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("it must look like http://127.0.0.1:8000")
        if parts.username or parts.query or parts.fragment:
            raise ValueError("it must have no user name, query or fragment")
        return url.rstrip("/").removesuffix("/v1")
