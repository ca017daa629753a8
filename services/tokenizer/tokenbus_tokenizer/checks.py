"""The checks on a request that need the vocabulary or the context length. A check that fails raises RequestError."""

from collections.abc import Iterable

from tokenbus_common.errors import RequestError
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.request import MAX_LOGPROBS
from tokenbus_common.protocol.scheduling import Submit


def check_submit(submit: Submit, model: ModelInfo, num_choices: int) -> None:
    _check_prompt_length(submit, model)
    _check_output_length(submit, model)
    _check_num_prompt_logprobs(submit, num_choices)
    check_token_ids("output", submit.output_token_ids, model)
    check_token_ids("logit_bias", submit.sampling.logit_bias, model)
    check_token_ids("stop_token_ids", submit.sampling.stop_token_ids, model)


def check_token_ids(field: str, token_ids: Iterable[int], model: ModelInfo) -> None:
    highest_id = max(token_ids, default=0)
    if highest_id >= model.vocab_size:
        raise RequestError(f"{field}: there is no token {highest_id} in a vocabulary of {model.vocab_size}")


def _check_prompt_length(submit: Submit, model: ModelInfo) -> None:
    num_prompt_tokens = len(submit.prompt_token_ids)
    if not num_prompt_tokens:
        raise RequestError("the prompt is empty")
    if num_prompt_tokens > model.max_input_tokens:
        raise model.prompt_too_long(num_prompt_tokens)


def _check_output_length(submit: Submit, model: ModelInfo) -> None:
    sampling = submit.sampling
    num_prompt_tokens = len(submit.prompt_token_ids)
    num_tokens_left = model.max_total_tokens - num_prompt_tokens
    max_tokens = num_tokens_left if sampling.max_tokens is None else min(sampling.max_tokens, num_tokens_left)
    if sampling.min_tokens > max_tokens:
        raise RequestError(f"min_tokens is {sampling.min_tokens}, but the reply can have only {max_tokens} tokens")
    if submit.output_token_ids and len(submit.output_token_ids) >= max_tokens:
        raise RequestError(f"the reply to continue is already complete, with {max_tokens} tokens")


def _check_num_prompt_logprobs(submit: Submit, num_choices: int) -> None:
    sampling = submit.sampling
    if not sampling.echo or sampling.logprobs is None:
        return
    num_logprobs = num_choices * len(submit.prompt_token_ids) * (1 + sampling.logprobs)
    if num_logprobs > MAX_LOGPROBS:
        raise RequestError(f"echo and logprobs ask for {num_logprobs} log-probabilities; the limit is {MAX_LOGPROBS}")
