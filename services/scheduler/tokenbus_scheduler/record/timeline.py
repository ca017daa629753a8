"""What happened in a record: members that came and went, preemptions, and slow requests.

It reads the recorded messages as plain maps and needs no scheduler, so it works for a record of any version.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from tokenbus_scheduler.record.file_format import RECEIVED, TICK
from tokenbus_scheduler.record.printable import printable
from tokenbus_scheduler.record.reader import Event, unpack

Fields = dict[str, Any]


@dataclass
class _Request:
    name: str
    member_ids: tuple[str, str]  # Its gateway and its detokenizer.
    num_prompt_tokens: int
    arrival_time: float
    queue_seconds: float | None = None
    first_token_time: float | None = None
    num_preemptions: int = 0


class Timeline:
    """A request is slow if it stays in the scheduler for `slow_seconds`. Its line comes when it ends."""

    def __init__(self, slow_seconds: float) -> None:
        self._slow_seconds = slow_seconds
        self._members: dict[str, str] = {}  # Their names, by id.
        self._requests: dict[int, _Request] = {}  # The open ones, by attempt.
        self._last_submit: Fields = {}

    def lines(self, event: Event) -> list[str]:
        """Raises ValueError for a message that lacks what every version has."""
        if event.kind == TICK:
            return []
        describe = self._on_received if event.kind == RECEIVED else self._on_sent
        try:
            return list(describe(event.member, unpack(event.payload), event.time))
        except (KeyError, TypeError) as error:
            raise ValueError(str(error)) from None

    def last_lines(self, now: float) -> Iterator[str]:
        for attempt in list(self._requests):
            yield from self._end(attempt, "still open", now)

    def _on_received(self, sender: str, message: Fields, now: float) -> Iterator[str]:
        match message["type"]:
            case "hello" if message["role"] != "operator":
                name = f"{message['role']} {sender} (host {message['host']}, pid {message['pid']})"
                self._members[sender] = printable(name)
                yield f"{self._members[sender]} joined"
            case "ready" if sender in self._members:
                yield f"{self._members[sender]} is ready"
            case "member_left":
                yield from self._remove(sender, "left" if message["graceful"] else "was lost", message["reason"], now)
            case "draining" if sender in self._members:
                yield f"{self._members[sender]} is draining"
            case "submit":
                self._last_submit = message
            case "cancel":
                yield from self._end(message["attempt"], "cancelled", now)
            case "reset_cache":
                yield "the prefix cache was reset"

    def _on_sent(self, receiver: str, message: Fields, now: float) -> Iterator[str]:
        match message["type"]:
            case "dismiss":
                yield from self._remove(receiver, "was evicted", message["reason"], now)
            case "accepted":
                self._open(self._last_submit["route"], int(message["num_prompt_tokens"]), now)
            case "metric_event" if request := self._requests.get(message["attempt"]):
                yield from self._on_metric_event(request, message)
            case "start_output" if request := self._requests.get(message["route"]["attempt"]):
                request.first_token_time = now
            case "tokens":
                for attempt in message["finish_reasons"]:
                    yield from self._end(attempt, "finished", now)
            case "direct_result":
                yield from self._end(message["attempt"], "finished", now)
            case "failed":
                yield from self._end(message["attempt"], f"failed with {printable(message['code'])}", now)

    def _on_metric_event(self, request: _Request, message: Fields) -> Iterator[str]:
        match message["event"]:
            case "started":
                request.queue_seconds = float(message["queue_seconds"])
            case "preempted":
                request.num_preemptions += 1
                yield f"{request.name} was preempted"
            case "recovered":
                yield f"{request.name} lost its worker, and was queued again"

    def _open(self, route: Fields, num_prompt_tokens: int, now: float) -> None:
        self._requests[route["attempt"]] = _Request(
            name=f"request {printable(route['request_id'])}",
            member_ids=(route["gateway"], route["detokenizer"]),
            num_prompt_tokens=num_prompt_tokens,
            arrival_time=now,
        )

    def _remove(self, member_id: str, verb: str, reason: str, now: float) -> Iterator[str]:
        if member_id not in self._members:
            return
        yield f"{self._members.pop(member_id)} {verb}: {printable(reason)}"
        for attempt, request in list(self._requests.items()):
            if member_id in request.member_ids:
                yield from self._end(attempt, "dropped with its gateway or detokenizer", now)

    def _end(self, attempt: int, outcome: str, now: float) -> Iterator[str]:
        request = self._requests.pop(attempt, None)
        if request is None or now - request.arrival_time < self._slow_seconds:
            return
        facts = [f"{outcome} after {now - request.arrival_time:.2f} s", f"{request.num_prompt_tokens} prompt tokens"]
        if request.queue_seconds is not None:
            facts.append(f"queued for {request.queue_seconds:.2f} s")
        if request.first_token_time is not None:
            facts.append(f"first token after {request.first_token_time - request.arrival_time:.2f} s")
        if request.num_preemptions:
            facts.append(f"preemptions: {request.num_preemptions}")
        yield f"{request.name} was slow: {', '.join(facts)}"
