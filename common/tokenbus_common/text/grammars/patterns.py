"""Reads a schema's pattern as JavaScript or Python does, and rewrites it for llguidance's stricter Rust."""

import re

_ESCAPE = r"\\[pPux]\{[\w=]{1,64}\}|\\."
_ANY_CHAR = r"\[\^\](?=[*+?{$)]|\Z)"  # JavaScript's. To Python, a `]` in that place is a member of the class.
_CLASS = r"\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*\]?"  # One that is never closed takes the rest, so no text is read twice.
_BRACES = r"\{(?:\d+(?:,\d*)?|,\d+)\}|\{"
_PART = re.compile(f"{_ESCAPE}|{_ANY_CHAR}|{_CLASS}|{_BRACES}", re.DOTALL)
_CLASS_PART = re.compile(rf"\[:\w+:\]|\\[dswDSW]-|{_ESCAPE}|[\[&~]", re.DOTALL)
_PARTS_WITH_CONTROL_CHARS = {".", "[^", *(f"\\{letter}" for letter in "sSDWPxunrtfv")}
_RUST_SPELLINGS = {r"\0": r"\x00", r"\<": "<", r"\>": ">", r"\Z": "$", "{": r"\{", "[^]": r"[\s\S]"}


def to_rust_syntax(pattern: str) -> str:
    return _PART.sub(_rewrite_part, pattern)


def may_match_control_char(pattern: str) -> bool:
    """An estimate, which errs towards yes."""
    is_anchored = pattern.startswith("^") and pattern.endswith("$")
    parts = re.findall(r"\\.|\[\^|\.", pattern)
    return not is_anchored or not _PARTS_WITH_CONTROL_CHARS.isdisjoint(parts)


def _rewrite_part(match: re.Match[str]) -> str:
    part = match[0]
    if part in _RUST_SPELLINGS:
        return _RUST_SPELLINGS[part]
    if part.startswith("["):
        return "[" + _CLASS_PART.sub(_rewrite_class_part, part[1:])
    return "{0" + part[1:] if part.startswith("{,") else part


def _rewrite_class_part(match: re.Match[str]) -> str:
    """In a class, Rust takes `[`, `&&` and `~~` for operators, and the dash of `\\s-` for a range."""
    part = match[0]
    is_operator = part in ("[", "&", "~")
    is_dash_after_class = len(part) == 3 and part.endswith("-")
    if is_operator or is_dash_after_class:
        return f"{part[:-1]}\\{part[-1]}"
    return _RUST_SPELLINGS.get(part, part)
