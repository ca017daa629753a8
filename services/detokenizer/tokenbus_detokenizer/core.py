"""The detokenizer's core. All of its state is rebuilt by replaying a request's tokens."""

from collections import defaultdict
from collections.abc import Callable

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.model.info import ModelCard
from tokenbus_common.protocol.codec import Mail, Message
from tokenbus_common.protocol.control import HUB, Ready, Welcome
from tokenbus_common.protocol.output import Close, Open, Output, Tokens
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import Spelling


class Detokenizer(Core):
    def __init__(self, load: Callable[[ModelCard], Spelling]) -> None:
        self._load = load
        self._model: ModelCard | None = None
        self._spelling: Spelling
        self.replies: dict[int, Reply] = {}  # by attempt

    def receive(self, sender: str, message: Message, now: float) -> Mail:
        match message:
            case Tokens():
                return self._decode(message)
            case Open():
                self.replies[message.route.attempt] = Reply(self._spelling, message)
            case Close() if message.attempt in self.replies:
                self.replies.pop(message.attempt).span.end()
            case Welcome():
                if message.model != self._model and not message.model.embeds:
                    self._spelling, self._model = self._load(message.model), message.model
                return [(HUB, Ready())]
        return []

    def reset(self, now: float) -> None:
        self.replies.clear()

    def _decode(self, batch: Tokens) -> Mail:
        outputs: dict[str, Output] = defaultdict(lambda: Output(attempts=[], tokens=[], texts=[], ends={}, extras={}))
        cancels: Mail = []
        last_rows = {attempt: row for row, attempt in enumerate(batch.attempts)} if batch.ends else {}
        for row, (attempt, token) in enumerate(zip(batch.attempts, batch.tokens, strict=True)):
            if (reply := self.replies.get(attempt)) is None:
                continue  # its text has ended it, and the scheduler has yet to hear
            output = outputs[reply.gateway]
            end = batch.ends.get(attempt) if last_rows.get(attempt) == row else None  # drafts give it several rows
            text, extra = reply.add(token, end, batch.scores.get(row))
            if extra:
                output.extras[len(output.tokens)] = extra
            if reply.end:
                output.ends[attempt] = reply.end
                self.replies.pop(attempt).span.end()
                if attempt not in batch.ends:
                    cancels.append((HUB, Cancel(attempt=attempt)))
            output.attempts.append(attempt)
            output.tokens.append(token)
            output.texts.append(text)
        return [*cancels, *outputs.items()]
