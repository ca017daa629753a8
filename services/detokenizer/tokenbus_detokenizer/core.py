"""The detokenizer's core: one Reply for each running attempt. Replaying a request's tokens rebuilds all its state."""

from collections import defaultdict
from collections.abc import Callable

from tokenbus_common.bus.service_loop import Core
from tokenbus_common.protocol.codec import Message, Outbox
from tokenbus_common.protocol.control import HUB, Ready, Welcome
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import AbortOutput, Output, StartOutput, Tokens
from tokenbus_common.protocol.scheduling import Cancel
from tokenbus_detokenizer.reply import Reply
from tokenbus_detokenizer.token_bytes import TokenBytes


class Detokenizer(Core):
    """Takes each step's tokens from the scheduler, and gives every gateway one Output with their text."""

    def __init__(self, load_token_bytes: Callable[[ModelInfo], TokenBytes]) -> None:
        self.replies: dict[int, Reply] = {}  # by attempt
        self._load_token_bytes = load_token_bytes
        self._model: ModelInfo | None = None
        self._token_bytes: TokenBytes

    def receive(self, sender: str, message: Message, now: float) -> Outbox:
        match message:
            case Tokens():
                return self._detokenize(message)
            case StartOutput():
                self.replies[message.route.attempt] = Reply(self._token_bytes, message)
            case AbortOutput() if message.attempt in self.replies:
                self._remove_reply(message.attempt)
            case Welcome():
                self._load_model(message.model)
                return [(HUB, Ready())]
        return []

    def reset(self, now: float) -> None:
        self.replies.clear()

    def _load_model(self, model: ModelInfo) -> None:
        if model != self._model and not model.is_embedding_model:
            self._token_bytes = self._load_token_bytes(model)
            self._model = model

    def _detokenize(self, batch: Tokens) -> Outbox:
        outputs: dict[str, Output] = defaultdict(_empty_output)  # by gateway
        cancels: Outbox = []
        # An attempt may have several rows, and its finish reason belongs to the last one.
        last_rows = {attempt: row for row, attempt in enumerate(batch.attempts)} if batch.finish_reasons else {}

        for row, (attempt, token_id) in enumerate(zip(batch.attempts, batch.token_ids, strict=True)):
            reply = self.replies.get(attempt)
            if reply is None:
                continue  # A stop string or a tool call ended the reply, and the scheduler has not heard of that yet.
            is_last_row = last_rows.get(attempt) == row
            finish_reason = batch.finish_reasons.get(attempt) if is_last_row else None
            text, extras = reply.add(token_id, finish_reason, batch.logprobs.get(row))

            output = outputs[reply.gateway]
            if extras:
                output.extras[len(output.token_ids)] = extras
            output.attempts.append(attempt)
            output.token_ids.append(token_id)
            output.texts.append(text)
            if reply.end:
                output.ends[attempt] = reply.end
                self._remove_reply(attempt)
                if attempt not in batch.finish_reasons:
                    cancels.append((HUB, Cancel(attempt=attempt)))
        return [*cancels, *outputs.items()]

    def _remove_reply(self, attempt: int) -> None:
        self.replies.pop(attempt).span.end()


def _empty_output() -> Output:
    return Output(attempts=[], token_ids=[], texts=[], ends={}, extras={})
