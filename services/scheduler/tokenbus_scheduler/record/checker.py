"""Tells a new scheduler what the recorded one was told, and compares what the two send."""

import traceback
from collections import deque
from pathlib import Path
from typing import Any

from tokenbus_common.protocol.codec import Message, decode, encode
from tokenbus_common.protocol.control import MemberInfo, Welcome
from tokenbus_scheduler.core import Scheduler
from tokenbus_scheduler.record.file_format import RECEIVED, SENT, Header
from tokenbus_scheduler.record.printable import printable
from tokenbus_scheduler.record.reader import Event, unpack

RANDOM_FIELDS = {"rendezvous_id"}  # The scheduler draws these, and no decision depends on them.
# A field with one of these in its name holds what a user sent or was sent, so its values are not shown.
PRIVATE_NAME_PARTS = ("token_ids", "sampling", "grammar", "parser_config", "logprobs", "embedding")


class DecisionChecker:
    def __init__(self, header: Header) -> None:
        self.num_decisions = 0  # The messages that both schedulers have sent.
        self._header = header
        self._scheduler: Scheduler | None = None
        self._unmatched: deque[tuple[str, Message]] = deque()  # Sent in the replay, and yet to come in the record.

    def check(self, event: Event) -> str | None:
        """Describes the difference, if this event shows one. No further event may be checked after that."""
        if event.kind == SENT:
            return self._compare(event)
        if self._unmatched:
            receiver, message = self._unmatched[0]
            return f"the record has nothing, and the replay has {message.type} to {printable(receiver)}"
        try:
            scheduler = self._scheduler or self._create_scheduler()
            message_in = decode(event.payload) if event.kind == RECEIVED else None
        except ValueError:
            return "the record has a message that this scheduler cannot read"
        try:
            if message_in is None:
                self._unmatched += scheduler.tick(event.time)
            else:
                self._unmatched += scheduler.receive(event.member, message_in, event.time)
        except Exception as error:  # The recorded scheduler may have ended in the same way.
            return f"the replay raised {_describe_error(error)}"
        return None

    def _create_scheduler(self) -> Scheduler:
        welcome = Welcome.model_validate(unpack(self._header.welcome))
        self._scheduler = Scheduler(welcome, MemberInfo.model_validate(unpack(self._header.own_info)))
        return self._scheduler

    def _compare(self, event: Event) -> str | None:
        if not self._unmatched:
            return f"the record has {_describe(event)}, and the replay has nothing"
        receiver, message = self._unmatched.popleft()
        payload = encode(message)
        if (receiver, payload) != (event.member, event.payload):
            try:
                recorded = decode(event.payload)  # This gives a field that is newer than the record its default.
            except ValueError:
                return f"the record has {_describe(event)}, which this scheduler cannot read"
            if (receiver, message.type) != (event.member, recorded.type):
                return f"the record has {_describe(event)}, and the replay has {message.type} to {printable(receiver)}"
            if difference := _first_difference("", unpack(encode(recorded)), unpack(payload)):
                return f"in {_describe(event)}, {difference}"
        self.num_decisions += 1
        return None


def _describe(event: Event) -> str:
    return f"{printable(unpack(event.payload)['type'])} to {printable(event.member)}"


def _describe_error(error: Exception) -> str:
    """The error's type and place. Its text is left out, since it may quote a prompt."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {frame.name}, {Path(frame.filename).name}:{frame.lineno}"


def _first_difference(path: str, recorded: Any, replayed: Any) -> str | None:
    name = path.rpartition(".")[2]
    if recorded == replayed or name in RANDOM_FIELDS:
        return None
    if any(part in name for part in PRIVATE_NAME_PARTS):
        return f"{path} differs; its values are a user's"
    if isinstance(recorded, dict) and isinstance(replayed, dict):
        prefix = f"{path}." if path else ""
        parts = [(prefix + printable(key), recorded.get(key), replayed.get(key)) for key in recorded | replayed]
    elif isinstance(recorded, list) and isinstance(replayed, list) and len(recorded) == len(replayed):
        parts = [(f"{path}[{index}]", recorded[index], replayed[index]) for index in range(len(recorded))]
    else:
        return f"{path} is {_show(recorded)} in the record and {_show(replayed)} in the replay"
    return next(filter(None, (_first_difference(*part) for part in parts)), None)


def _show(value: Any) -> str:
    """Only numbers are shown, since a text or a map may hold what a user wrote."""
    if value is None or isinstance(value, int | float):
        return str(value)
    if isinstance(value, list) and all(isinstance(entry, int) for entry in value):
        return printable(value)
    return f"a text of {len(value)} characters" if isinstance(value, str) else f"{len(value)} entries"
