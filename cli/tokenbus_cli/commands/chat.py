"""`tokenbus chat`: a conversation in the terminal."""

import re
import sys
from contextlib import suppress
from typing import Any

from tokenbus import Client, InvalidRequestError

CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model's text must not steer the terminal


def converse(client: Client, system: str | None, fields: dict[str, Any]) -> None:
    history = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    if interactive:
        with suppress(ImportError):
            import readline  # noqa: F401 (it gives input() line editing)
        print("Ctrl-C stops a reply, and Ctrl-D leaves.")
    with suppress(EOFError):
        while True:
            if not (line := input("> " if interactive else "").strip()):
                continue
            asked = [*history, {"role": "user", "content": line}]
            try:
                history = [*asked, {"role": "assistant", "content": _print_reply(client, asked, fields)}]
            except InvalidRequestError as error:
                if not interactive:
                    raise
                print(f"error: {error}", file=sys.stderr)


def _print_reply(client: Client, messages: list[dict[str, str]], fields: dict[str, Any]) -> str:
    reply = ""
    with suppress(KeyboardInterrupt), client.stream_chat(messages, **fields) as pieces:
        for piece in pieces:
            reply += piece.text
            print(CONTROL_CHARACTERS.sub("", piece.text), end="", flush=True)
    print()
    return reply
