"""The flags of `tokenbus bench`, their limits, and what they stand for."""

import re
from pathlib import Path
from typing import Annotated, Any, Self
from urllib.parse import urlsplit

import msgpack
from pydantic import Field, model_validator
from pydantic_core import from_json

from tokenbus_cli.bench.clients.interface import Server
from tokenbus_cli.bench.load import DEFAULT_LOADS, LOADS, Load, Span
from tokenbus_cli.bench.run import TIMEOUT_SECONDS
from tokenbus_cli.bench.wording import Prompts, Wording
from tokenbus_common.errors import FatalError
from tokenbus_common.settings import Seconds, Settings

MAX_SERVERS = 8
MAX_TOKENS = 1 << 20  # in a prompt or a reply, and the highest id
MAX_ROUND_TOKENS = 20_000_000  # a round's prompts are drawn before it starts
MAX_TIMED_TOKENS = 100_000_000  # every gap is kept until its load is done
MAX_FILE_BYTES = 1 << 20
DEFAULT_LENGTHS = (32, 128)
NAME_PATTERN = r"[\w.+ -]{1,40}"
HOST_PATTERN = r"(?:[a-zA-Z0-9_][a-zA-Z0-9_.-]*|\[[0-9a-fA-F:.]+\])"
URL_PATTERN = rf"tcp://{HOST_PATTERN}:\d+|https?://{HOST_PATTERN}(?::\d+)?(?:/[^?#\s]*)?"
Z85_KEY_PATTERN = rb"[\w.:+=^!/*?&<>()\[\]{}@%$#-]{40}"
# The request fields that --fields may not set, each with what sets it.
SET_BY_FLAGS = {
    "model": "--model",
    "prompt": "--prompts",
    "messages": "--prompts",
    "max_tokens": "--reply-tokens",
    "max_completion_tokens": "--reply-tokens",
    "ignore_eos": "--allow-eos",
    "n": "--requests",
    "stream": "the command itself",
    "timeout": "--timeout",
}


class LoadSettings(Settings):
    loads: str | None = None
    """Some of solo,few,crowd,prefix,long,decode,prefill,batch,agents. Default: the first five, unless the flags
    below describe a load of your own."""
    requests: Annotated[int, Field(ge=1, le=1_000_000)] | None = None
    """Requests in a round. Default: 32, or twice the concurrency if that is more."""
    concurrency: Annotated[int, Field(ge=1, le=16384)] | None = None
    """Requests that are open at once. Default: 8."""
    rate: Annotated[float, Field(ge=0.001, le=100_000)] | None = None
    """Start this many requests a second instead, at random (Poisson) times, however many are open."""
    prompt_tokens: str | None = None
    """A prompt's length after the common prefix: N or LEAST-MOST. Default: 32-128."""
    reply_tokens: str | None = None
    """A reply's length: N or LEAST-MOST. Default: 32-128."""
    common_prefix: Annotated[int, Field(ge=0, le=MAX_TOKENS)] | None = None
    """Tokens with which all the prompts of a round begin. Default: 0."""

    @model_validator(mode="after")
    def _nothing_is_ignored(self) -> Self:
        if self.loads is not None and self._custom_flags():
            flag = self._custom_flags()[0].replace("_", "-")
            raise ValueError(f"--loads have their own sizes, and take no --{flag}")
        if self.rate and self.concurrency:
            raise ValueError("give --concurrency or --rate, not both")
        if self.requests and self.concurrency and self.concurrency > self.requests:
            raise ValueError(f"--concurrency {self.concurrency} is never reached with --requests {self.requests}")
        return self

    def chosen(self) -> dict[str, Load]:
        if self._custom_flags():
            return {"custom": self._custom_load()}
        names = list(DEFAULT_LOADS) if self.loads is None else self.loads.split(",")
        if not LOADS.keys() >= set(names):
            raise FatalError(f"--loads {self.loads}: choose from {','.join(LOADS)}")
        return {name: LOADS[name] for name in names}

    def _custom_flags(self) -> list[str]:
        """The given flags that describe a custom load."""
        return [name for name, value in self if name != "loads" and value is not None]

    def _custom_load(self) -> Load:
        requests = self.requests or max(32, 2 * (self.concurrency or 0))
        concurrency = None if self.rate else (self.concurrency or min(8, requests))
        common_prefix = self.common_prefix or 0
        prompt_tokens = _parse_span("--prompt-tokens", self.prompt_tokens, least=1) or DEFAULT_LENGTHS
        reply_tokens = _parse_span("--reply-tokens", self.reply_tokens, least=1) or DEFAULT_LENGTHS
        num_tokens = requests * (common_prefix + max(prompt_tokens) + max(reply_tokens))
        if num_tokens > MAX_ROUND_TOKENS:
            raise FatalError(f"a round of this load has up to {num_tokens:,} tokens; the limit is {MAX_ROUND_TOKENS:,}")
        return Load(requests, concurrency, prompt_tokens, reply_tokens, common_prefix, self.rate)


class RoundSettings(Settings):
    rounds: Annotated[int, Field(ge=1, le=100)] = 3
    """Turns that each server takes on each load."""
    warm_up_rounds: Annotated[int, Field(ge=0, le=100)] = 0
    """Whole rounds before those, which are not counted. Two short requests precede every turn anyway."""
    seed: int | None = None
    """Draw the same requests as another run with this seed. A server may still have those in its cache."""
    timeout: Seconds = TIMEOUT_SECONDS
    """Seconds after which a request has failed."""


class RequestSettings(Settings):
    prompts: Prompts = "tokens"
    """Random token ids; or as many common words, as text or as a chat."""
    token_ids: str | None = None
    """LEAST-MOST of the ids in prompts of tokens. Default: 1000-29999."""
    allow_eos: bool = False
    """Send no ignore_eos, and accept replies that end early."""
    fields: str | None = None
    """More request fields, as a JSON object or @FILE, such as '{"temperature": 0.8}'. A null takes one out."""

    def token_id_span(self) -> Span:
        if self.token_ids is not None and self.prompts != "tokens":
            raise FatalError(f"--token-ids has no effect on --prompts {self.prompts}")
        return _parse_span("--token-ids", self.token_ids, least=0) or Load.token_ids

    def wording(self) -> Wording:
        value = "{}" if self.fields is None else self.fields
        text = _read_file("--fields", Path(value[1:])) if value.startswith("@") else value
        try:
            fields: Any = from_json(text, allow_inf_nan=False)
        except ValueError as error:
            raise FatalError(f"--fields is not JSON: {error}") from None
        if not isinstance(fields, dict):
            raise FatalError("--fields must be a JSON object")
        try:
            msgpack.packb(fields)
        except OverflowError:
            raise FatalError("--fields has an integer of over 64 bits") from None
        if taken := sorted(fields.keys() & SET_BY_FLAGS):
            raise FatalError(f"--fields cannot set {taken[0]}, which comes from {SET_BY_FLAGS[taken[0]]}")
        return Wording(self.prompts, self.allow_eos, fields)


class AccessSettings(Settings):
    model: list[str] = []
    """MODEL for every server, or NAME=MODEL for one. Default: the first that a server lists."""
    api_key: list[str] = []
    """KEY for every server, or NAME=KEY for one."""
    server_key: Path | None = None
    """The sdk.pub file, where the tcp:// ports are encrypted."""

    def servers(self, given: list[str]) -> dict[str, Server]:
        urls = dict(map(_parse_server, given))
        if len(urls) < len(given):
            raise FatalError("two servers have one name; give each as NAME=URL")
        if not 1 <= len(urls) <= MAX_SERVERS:
            raise FatalError(f"give from 1 to {MAX_SERVERS} servers")
        if not all(key.isascii() and key.isprintable() for key in self.api_key):
            raise FatalError("--api-key must be printable ASCII")
        models = _by_server("--model", self.model, urls)
        keys = _by_server("--api-key", self.api_key, urls)
        server_key = self._server_key(urls)
        return {name: Server(url, models[name], keys[name], server_key) for name, url in urls.items()}

    def _server_key(self, urls: dict[str, str]) -> str | None:
        if self.server_key is None:
            return None
        if not any(url.startswith("tcp://") for url in urls.values()):
            raise FatalError("--server-key is for tcp:// addresses")
        key = _read_file("--server-key", self.server_key).strip()
        if not re.fullmatch(Z85_KEY_PATTERN, key):
            raise FatalError(f"--server-key {self.server_key}: it is not the sdk.pub of `tokenbus keygen`")
        return key.decode()


def check_timed_tokens(loads: dict[str, Load], num_turns: int) -> None:
    num_tokens = num_turns * max(load.requests * max(load.reply_tokens) for load in loads.values())
    if num_tokens > MAX_TIMED_TOKENS:
        raise FatalError(
            f"a load has up to {num_tokens:,} reply tokens over its turns; the limit is {MAX_TIMED_TOKENS:,}"
        )


def _parse_server(argument: str) -> tuple[str, str]:
    """The name and the URL. With no name, the host and port stand for it."""
    if match := re.fullmatch(rf"(?:({NAME_PATTERN})=)?({URL_PATTERN})", argument):
        name, url = match.groups()
        try:
            parts = urlsplit(url)
            if parts.port != 0:
                parts.netloc.encode("idna")  # raises for a host name that cannot be looked up
                return name or parts.netloc, url
        except ValueError as error:
            raise FatalError(f"{argument}: {error}") from None
    raise FatalError(
        f"{argument}: a server is URL or NAME=URL, with a name of up to 40 letters, digits and .+-_ "
        "and a URL such as http://127.0.0.1:8000 or tcp://127.0.0.1:5555"
    )


def _by_server(flag: str, values: list[str], urls: dict[str, str]) -> dict[str, str | None]:
    """Each server's value of a flag that is given as VALUE for all servers, or as NAME=VALUE for one."""
    given: dict[str | None, str] = {}  # None stands for all servers
    for value in values:
        name = None
        if named := re.fullmatch(r"([^=]+)=([^=].*)", value):  # a key in base64 has "=" only at its end
            name, value = named.groups()
            if name not in urls:
                raise FatalError(f"{flag} NAME=VALUE: the names are {', '.join(urls)}")
        if name in given:
            raise FatalError(f"{flag} is given twice for one server")
        given[name] = value
    default = given.get(None)
    return {name: given.get(name, default) for name in urls}


def _parse_span(flag: str, text: str | None, least: int) -> Span | None:
    if text is None:
        return None
    if match := re.fullmatch(r"(\d{1,9})(?:-(\d{1,9}))?", text):
        low = int(match[1])
        high = int(match[2] or match[1])
        if least <= low <= high <= MAX_TOKENS:
            return low, high
    raise FatalError(f"{flag} {text}: give N or LEAST-MOST, from {least} to {MAX_TOKENS}")


def _read_file(flag: str, path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise FatalError(f"{flag} {path}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise FatalError(f"{flag} {path}: the limit is {MAX_FILE_BYTES} bytes")
    return content
