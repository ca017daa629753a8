"""Takes a custom tool's text out of the JSON arguments of its call, as they stream."""

import json
import re

from pydantic_core import from_json

from tokenbus_gateway.http.routes.openai.responses_tools import CUSTOM_PARAMETER

_OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_PARAMETER}"\s*:\s*"')
# A string's content, up to its closing quote or an unfinished escape. A surrogate pair counts as one escape.
_CONTENT = re.compile(r'([^"\\]+|\\["\\/bfnrt]|\\u(?![dD][89abAB])[0-9a-fA-F]{4}|(\\u[0-9a-fA-F]{4}){2})*')
_decode_string = json.JSONDecoder(strict=False).decode  # A model may write a line break without an escape.


class CustomInputDecoder:
    def __init__(self) -> None:
        self._undecoded = ""
        self._is_in_text = False

    def feed(self, arguments: str) -> str:
        """Returns the text that this piece of the arguments completes."""
        self._undecoded += arguments
        if not self._is_in_text:
            opening = _OPENING.match(self._undecoded)
            if not opening:
                return ""
            self._is_in_text = True
            self._undecoded = self._undecoded[opening.end() :]
        content = _CONTENT.match(self._undecoded)
        assert content
        self._undecoded = self._undecoded[content.end() :]
        return str(_decode_string(f'"{content[0]}"'))

    def finish(self) -> str:
        """Returns the rest. Where no grammar rules a call, its arguments may have a bad escape or another form."""
        if self._is_in_text:
            is_closed = self._undecoded.startswith('"')
            return "" if is_closed else self._undecoded
        try:
            arguments = from_json(self._undecoded, allow_partial="trailing-strings")
        except ValueError:
            return self._undecoded
        if arguments == {}:
            return ""
        text = arguments.get(CUSTOM_PARAMETER) if isinstance(arguments, dict) else None
        return text if isinstance(text, str) else self._undecoded
