"""The detokenizer's core. All of its state is rebuilt by replaying a request's tokens."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from tokenbus_common.messages import HUB, Cancel, Close, End, Mail, Message, Open, Output, Ready, Tokens, Welcome
from tokenbus_common.model_files import ModelCard
from tokenbus_common.shell import Core
from tokenbus_detokenizer.spelling import Spelling
from tokenbus_detokenizer.text import Text


@dataclass
class _Reply:
    gateway: str
    cached_tokens: int
    text: Text


class Detokenizer(Core):
    def __init__(self, load: Callable[[ModelCard], Spelling]) -> None:
        self._load = load
        self._model: ModelCard | None = None
        self._spelling: Spelling
        self.replies: dict[int, _Reply] = {}  # by attempt

    def receive(self, sender: str, message: Message, now: float) -> Mail:
        match message:
            case Tokens():
                return self._decode(message)
            case Open(route=route):
                text = Text(self._spelling, message.sampling, message.output)
                self.replies[route.attempt] = _Reply(route.gateway, message.cached_tokens, text)
            case Close():
                self.replies.pop(message.attempt, None)
            case Welcome():
                if message.model != self._model:
                    self._spelling, self._model = self._load(message.model), message.model
                return [(HUB, Ready())]
        return []

    def reset(self, now: float) -> None:
        self.replies.clear()

    def _decode(self, batch: Tokens) -> Mail:
        outputs: dict[str, Output] = defaultdict(lambda: Output(attempts=[], tokens=[], texts=[], ends={}))
        cancels: Mail = []
        for attempt, token in zip(batch.attempts, batch.tokens, strict=True):
            if (reply := self.replies.get(attempt)) is None:
                continue  # a stop string ended it, and the scheduler has yet to hear
            output, reason = outputs[reply.gateway], batch.ends.get(attempt)
            text = "" if reason == "stop" else reply.text.add(token)  # a stop token is counted, not spelled
            if reply.text.stopped:
                reason = "stop"
                cancels.append((HUB, Cancel(attempt=attempt)))
            if reason:
                text += reply.text.flush()
                output.ends[attempt] = End(reason=reason, cached_tokens=reply.cached_tokens)
                del self.replies[attempt]
            output.attempts.append(attempt)
            output.tokens.append(token)
            output.texts.append(text)
        return [*cancels, *outputs.items()]
