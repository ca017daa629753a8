"""The detokenizer's core. All of its state is rebuilt by replaying a request's tokens."""

from collections import defaultdict
from collections.abc import Callable

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Ready, Welcome
from tokenbus_common.protocol.output import AbortOutput, Output, StartOutput, Tokens
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import TokenBytes


class Detokenizer(Core):
    def __init__(self, load: Callable[[ModelInfo], TokenBytes]) -> None:
        self._load = load
        self._model: ModelInfo | None = None
        self._spelling: TokenBytes
        self.replies: dict[int, Reply] = {}  # by attempt

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Tokens():
                return self._decode(message)
            case StartOutput():
                self.replies[message.route.attempt] = Reply(self._spelling, message)
            case AbortOutput() if message.attempt in self.replies:
                self.replies.pop(message.attempt).span.end()
            case Welcome():
                if message.model != self._model and not message.model.is_embedding_model:
                    self._spelling, self._model = self._load(message.model), message.model
                return [(HUB, Ready())]
        return []

    def reset(self, now: float) -> None:
        self.replies.clear()

    def _decode(self, batch: Tokens) -> Outbox:
        outputs: dict[str, Output] = defaultdict(
            lambda: Output(attempts=[], token_ids=[], texts=[], ends={}, extras={})
        )
        cancels: Outbox = []
        last_rows = {attempt: row for row, attempt in enumerate(batch.attempts)} if batch.finish_reasons else {}
        for row, (attempt, token) in enumerate(zip(batch.attempts, batch.token_ids, strict=True)):
            if (reply := self.replies.get(attempt)) is None:
                continue  # its text has ended it, and the scheduler has yet to hear
            output = outputs[reply.gateway]
            end = (
                batch.finish_reasons.get(attempt) if last_rows.get(attempt) == row else None
            )  # drafts give it several rows
            text, extra = reply.add(token, end, batch.logprobs.get(row))
            if extra:
                output.extras[len(output.token_ids)] = extra
            if reply.end:
                output.ends[attempt] = reply.end
                self.replies.pop(attempt).span.end()
                if attempt not in batch.finish_reasons:
                    cancels.append((HUB, Cancel(attempt=attempt)))
            output.attempts.append(attempt)
            output.token_ids.append(token)
            output.texts.append(text)
        return [*cancels, *outputs.items()]
