"""`tokenbus chat`: a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from typing import Any

from tokenbus import Client, InvalidRequestError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not control the terminal


def run_chat(client: Client, system_prompt: str | None, sampling_params: dict[str, Any]) -> None:
    """Answer each line of standard input until it ends."""
    history = [{"role": "system", "content": system_prompt}] if system_prompt else []
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (the import gives input() line editing)
        print("Ctrl-C stops a reply, and Ctrl-D leaves.")

    while True:
        try:
            line = input("> " if interactive else "").strip()
        except EOFError:
            return
        if not line:
            continue
        messages = [*history, {"role": "user", "content": line}]
        try:
            reply = _stream_reply(client, messages, sampling_params)
        except InvalidRequestError as error:
            if not interactive:
                raise
            print(f"error: {error}", file=sys.stderr)
        else:
            history = [*messages, {"role": "assistant", "content": reply}]


def _stream_reply(client: Client, messages: list[dict[str, str]], sampling_params: dict[str, Any]) -> str:
    """Print the reply as it arrives, and return its text. Ctrl-C ends the reply early."""
    reply = ""
    with suppress(KeyboardInterrupt), client.stream_chat(messages, **sampling_params) as stream:
        for chunk in stream:
            reply += chunk.text
            print(CONTROL_CHARACTERS.sub("", chunk.text), end="", flush=True)
    print()
    return reply
