"""Sending one row over HTTP, through a server's restarts and passing faults."""

import asyncio
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from http import HTTPStatus

import aiohttp

from tokenbus_cli.batch.input_file import Request
from tokenbus_cli.batch.output_file import Result
from tokenbus_cli.batch.settings import SendSettings
from tokenbus_common.errors import FatalError

ABSENT_STATUSES = (HTTPStatus.BAD_GATEWAY, HTTPStatus.SERVICE_UNAVAILABLE, HTTPStatus.GATEWAY_TIMEOUT)
RETRY_PAUSES = (0.25, 0.5, 1, 2, 4, 8)  # seconds
HEALTH_POLL_SECONDS = 0.5
CONNECT_TIMEOUT = 10.0
DEFAULT_RETRY_AFTER = 1
MAX_RETRY_AFTER = 60
MAX_ANSWER_BYTES = 256 << 20


@dataclass(frozen=True)
class Refusal:
    """The server is full."""

    retry_after: float


class _PassingFaultError(Exception):
    """Another attempt may succeed. `result` stands if none does."""

    def __init__(self, result: Result) -> None:
        self.result = result


class Sender:
    """Raises FatalError where no row could succeed, so that such a fault is not written down as every row's result."""

    def __init__(self, settings: SendSettings, notify: Callable[[str], None]) -> None:
        self._settings = settings
        self._notify = notify
        self._health_check: asyncio.Task[None] | None = None
        headers = {"Content-Type": "application/json"}
        if settings.api_key:
            headers["Authorization"] = f"Bearer {settings.api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),  # the window is the limit
            headers=headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=settings.request_timeout, sock_connect=CONNECT_TIMEOUT),
        )

    async def send(self, request: Request) -> Result | Refusal:
        """An outage of any length costs one attempt, so only a row that fails on a healthy server runs out of them."""
        pauses = iter(RETRY_PAUSES)
        while True:
            try:
                return await self._attempt(request)
            except _PassingFaultError as fault:
                result = fault.result
            await self._wait_until_healthy()
            pause = next(pauses, None)
            if pause is None:
                return result
            await asyncio.sleep(pause)

    async def aclose(self) -> None:
        if self._health_check:
            self._health_check.cancel()
        await self._session.close()

    async def _attempt(self, request: Request) -> Result | Refusal:
        url = f"{self._settings.url}{request.route}"
        try:
            async with self._session.post(url, data=request.body, allow_redirects=False) as response:
                content = await _read_within_limit(response)
        except (aiohttp.ClientSSLError, aiohttp.InvalidURL) as error:
            raise FatalError(f"cannot use {self._settings.url}: {error}") from None
        except aiohttp.ClientError as error:
            raise _PassingFaultError(Result.of_failure(request, "connection_error", _describe(error))) from None
        except TimeoutError:
            await self._wait_until_healthy()  # a server that is frozen must not fail row after row
            message = f"no answer came within --request-timeout, which is {self._settings.request_timeout:g} s"
            return Result.of_failure(request, "timeout", message)
        if content is None:
            return Result.of_failure(request, "too_large", f"the answer has more than {MAX_ANSWER_BYTES:,} bytes")
        return self._interpret(request, response, content)

    def _interpret(self, request: Request, response: aiohttp.ClientResponse, content: bytes) -> Result | Refusal:
        status = response.status
        if status == HTTPStatus.TOO_MANY_REQUESTS:
            return Refusal(_parse_retry_after(response.headers.get("Retry-After", "")))
        if status == HTTPStatus.UNAUTHORIZED:
            raise FatalError(f"{self._settings.url} answers 401: the --api-key is missing or wrong")
        if HTTPStatus.MULTIPLE_CHOICES <= status < HTTPStatus.BAD_REQUEST:
            location = response.headers.get("Location")
            raise FatalError(f"{self._settings.url} redirects to {location!r}; give the server itself as --url")
        try:
            body = json.loads(content)
        except (ValueError, RecursionError):
            if status == HTTPStatus.OK:
                return Result.of_failure(request, "invalid_response", "the server's answer is not JSON")
            body = content.decode(errors="replace")  # such as a proxy's error page
        result = Result.of_answer(request, status, response.headers.get("X-Request-Id"), body)
        if status in ABSENT_STATUSES and response.headers.get("X-Should-Retry") != "false":
            raise _PassingFaultError(result)
        return result

    async def _wait_until_healthy(self) -> None:
        """All waiting rows share one check."""
        if self._health_check is None or self._health_check.done():
            self._health_check = asyncio.create_task(self._poll_health())
        await self._health_check

    async def _poll_health(self) -> None:
        timeout = self._settings.reconnect_timeout
        deadline = time.monotonic() + timeout
        cause = await self._cause_of_absence()
        if cause:
            self._notify(f"waiting up to {timeout:g} s for {self._settings.url}: {cause}")
        while cause:
            if time.monotonic() >= deadline:
                raise FatalError(f"{self._settings.url} has been absent for {timeout:g} s: {cause}")
            await asyncio.sleep(HEALTH_POLL_SECONDS)
            cause = await self._cause_of_absence()

    async def _cause_of_absence(self) -> str | None:
        """A server that has no such route shows by its 404 that it is there."""
        url = f"{self._settings.url}/health"
        timeout = aiohttp.ClientTimeout(total=CONNECT_TIMEOUT)
        try:
            async with self._session.get(url, timeout=timeout, allow_redirects=False) as response:
                return f"it answers {response.status}" if response.status in ABSENT_STATUSES else None
        except aiohttp.ClientError as error:
            return _describe(error)
        except TimeoutError:
            return "it does not answer"


async def _read_within_limit(response: aiohttp.ClientResponse) -> bytes | None:
    content = bytearray()
    async for chunk in response.content.iter_any():
        content += chunk
        if len(content) > MAX_ANSWER_BYTES:
            return None
    return bytes(content)


def _parse_retry_after(header: str) -> float:
    """The header's other form, a date, gets the default."""
    seconds = float(header) if header.isdecimal() else 0
    return min(seconds or DEFAULT_RETRY_AFTER, MAX_RETRY_AFTER)


def _describe(error: aiohttp.ClientError) -> str:
    if isinstance(error, aiohttp.ClientConnectorError):
        return f"cannot connect ({error.strerror})"
    if isinstance(error, aiohttp.ClientResponseError):
        return "its answer is not HTTP"
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        return "it does not take the connection"
    return "the connection broke before the answer was whole"
