"""The checks on a request that need the vocabulary or the context length."""

from collections.abc import Iterable

from tokenbus_common.errors import RequestError
from tokenbus_common.model.info import ModelInfo
from tokenbus_common.protocol.request import MAX_LOGPROBS
from tokenbus_common.protocol.scheduling import Submit


def prompt_limit(model: ModelInfo) -> str:
    context = "" if model.is_embedding_model else f", of a context of {model.max_total_tokens}"
    return f"the limit is {model.max_input_tokens} tokens{context}"


def check(submit: Submit, model: ModelInfo, choices: int) -> None:
    sampling, length = submit.sampling, len(submit.prompt_token_ids)
    if not length:
        raise RequestError("the prompt is empty")
    if length > model.max_input_tokens:
        raise RequestError(f"the prompt has {length} tokens; {prompt_limit(model)}")
    room = model.max_total_tokens - length
    most = room if sampling.max_tokens is None else sampling.max_tokens
    if most > room:
        raise RequestError(
            f"max_tokens is {most}, but a prompt of {length} tokens leaves {room} "
            f"of a context of {model.max_total_tokens}"
        )
    if sampling.min_tokens > most:
        raise RequestError(f"min_tokens is {sampling.min_tokens}, but the reply can have only {most} tokens")
    scores = choices * length * (1 + sampling.logprobs) if sampling.echo and sampling.logprobs is not None else 0
    if scores > MAX_LOGPROBS:
        raise RequestError(f"echo and logprobs ask for {scores} log-probabilities; the limit is {MAX_LOGPROBS}")
    if len(submit.output_token_ids) >= max(1, most):
        raise RequestError(f"the reply to continue is already complete, with {most} tokens")
    check_tokens("output", submit.output_token_ids, model)
    check_tokens("logit_bias", sampling.logit_bias, model)
    check_tokens("stop_token_ids", sampling.stop_token_ids, model)


def check_tokens(field: str, tokens: Iterable[int], model: ModelInfo) -> None:
    if (highest := max(tokens, default=0)) >= model.vocab_size:
        raise RequestError(f"{field}: there is no token {highest} in a vocabulary of {model.vocab_size}")
