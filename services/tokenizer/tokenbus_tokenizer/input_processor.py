"""Turns a client's request into a Submit for the scheduler, or into its result where no forward pass is needed."""

from datetime import datetime
from functools import partial
from hashlib import blake2b

from tokenbus_common.errors import PROMPT_TOO_LONG, RequestError
from tokenbus_common.model.embedding_config import MODEL_CONFIG
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.images import PromptImage
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.output import DirectResult
from tokenbus_common.protocol.request import TRUNCATE_TO_FIT, InferenceRequest, SamplingParams
from tokenbus_common.protocol.scheduling import Encode, Submit
from tokenbus_common.text.grammars.compiler import grammar_eos_token_ids
from tokenbus_common.text.grammars.tokenizer import HiddenTokens
from tokenbus_tokenizer.bad_words import encode_bad_words
from tokenbus_tokenizer.chat.template import ChatTemplate
from tokenbus_tokenizer.checks import check_submit, check_token_ids
from tokenbus_tokenizer.embedding_prompts import EmbeddingPrompts
from tokenbus_tokenizer.encoder import Encoder
from tokenbus_tokenizer.images.placeholders import ImagePlaceholders, after_truncation
from tokenbus_tokenizer.pair_encoder import PairEncoder
from tokenbus_tokenizer.reply_plan import ReplyPlan, ReplyPlanner, answers_at_once

OUTPUTS = {"generate": "text", "embed": "embeddings", "rerank": "relevance scores"}  # by task
MIN_PAIR_TOKENS = 8  # Room for a pair's special tokens, and for some of each text.
CALL_SALT_BYTES = 7  # The salt must fit a 64-bit integer on the bus.


class InputProcessor:
    """Renders, encodes and checks the requests for one model. A request that cannot be served raises RequestError."""

    def __init__(self, files: ModelFiles, model: ModelInfo, trust_remote_code: bool = False) -> None:
        self.model = model
        self._model_digest = model.digest
        self._encoder = Encoder(files, trust_remote_code)
        embedding_config = files.json(MODEL_CONFIG) if model.is_embedding_model else {}
        self._embedding_prompts = EmbeddingPrompts(embedding_config, self._encoder)
        if model.is_reranker:
            self._pair_encoder = PairEncoder(self._encoder)
        self._images: ImagePlaceholders | None = None
        if model.max_images:
            self._images = ImagePlaceholders(files.required_vision_config(), model, self._encoder.token_of)
        self.template = ChatTemplate(self._encoder, model, image_marker=self._images.marker if self._images else "")
        self._grammar_eos_token_ids = grammar_eos_token_ids(files, model, self._encoder.backend)
        hidden_tokens = HiddenTokens.of(self._encoder.backend, model.vocab_size, self._grammar_eos_token_ids)
        self._planner = ReplyPlanner(hidden_tokens, has_eos_token=bool(model.eos_token_ids))

    def render(self, request: InferenceRequest) -> str | list[int]:
        """The request's prompt, or its chat as the template writes it."""
        if request.chat is None:
            return request.prompt or []
        now = datetime.fromisoformat(request.prompt_time) if request.prompt_time else datetime.now()
        return self.template.render(request.chat, now, answers_at_once=answers_at_once(request))

    def process(self, message: Encode, prompt: str | list[int]) -> Submit | DirectResult:
        """`prompt` is what `render` returned. A Submit's grammar has not been validated yet."""
        request = message.request
        self._check_same_model(message)
        if request.query is not None:
            return self._process_pair(message, request.query, document=str(request.prompt))
        is_embedding = request.task == self.model.task == "embed"
        instruction = self._embedding_prompts.instruction_for(request) if is_embedding else ""
        images: list[PromptImage] = []
        if not isinstance(prompt, str):
            token_ids = prompt
        elif self._images and (digests := image_digests(request)):
            encode = partial(self._encode, request=request)
            token_ids, images = self._images.encode(prompt, digests, message.image_sizes, encode)
        else:
            token_ids = self._encode(instruction + prompt, request)
        check_token_ids("prompt", token_ids, self.model)
        if request.task in ("tokenize", "detokenize"):
            text = self._encoder.decode(token_ids) if request.task == "detokenize" else ""
            return DirectResult(attempt=message.route.attempt, token_ids=token_ids, text=text)

        self._check_task(request)
        plan = self._plan_reply(request, prompt)
        prompt_token_ids = _truncate(token_ids, request, self.model)
        submit = Submit(
            route=message.route,
            prompt_token_ids=prompt_token_ids,
            images=after_truncation(images, num_cut_tokens=len(token_ids) - len(prompt_token_ids)),
            output_token_ids=request.output,
            sampling=request.sampling,
            stop_token_ids=self._stop_token_ids(request.sampling, has_grammar=plan.grammar is not None),
            recovery_timeout=message.recovery_timeout,
            bad_word_token_ids=encode_bad_words(request.sampling.bad_words, self._encoder, self.model.vocab_size),
            grammar=plan.grammar,
            fallback_grammar=plan.fallback_grammar,
            parser_config=plan.parser_config,
            adapter=message.adapter,
            dimensions=request.dimensions,
            num_instruction_tokens=self._embedding_prompts.count_tokens(instruction, _adds_special_tokens(request)),
        )
        check_submit(submit, self.model, num_choices=request.choices)
        return submit

    def check_num_chars(self, text: str, request: InferenceRequest) -> None:
        """Refuses, without encoding it, a text that would not fit even if it consisted of the longest token."""
        must_fit = request.task not in ("tokenize", "rerank") and not request.sampling.truncate_prompt_tokens
        max_chars = self.model.max_input_tokens * self._encoder.max_chars_per_token
        if must_fit and len(text) > max_chars:
            max_tokens = self.model.max_input_tokens
            raise RequestError(f"{PROMPT_TOO_LONG}: {len(text)} characters cannot fit in {max_tokens} tokens")

    def _check_same_model(self, message: Encode) -> None:
        """A reply may be continued only by the model and the adapter that began it."""
        request = message.request
        if request.model_digest not in (None, self._model_digest):
            raise RequestError("the model has changed since the reply began", "unavailable")
        if request.adapter_digest not in (None, message.adapter and message.adapter.digest):
            raise RequestError("the adapter has changed since the reply began", "unavailable")

    def _process_pair(self, message: Encode, query: str, document: str) -> Submit:
        """A reranker's input, which is always cut to fit."""
        request = message.request
        self._check_task(request)
        max_len = self.model.max_input_tokens
        requested_len = request.sampling.truncate_prompt_tokens
        if requested_len and requested_len != TRUNCATE_TO_FIT:
            max_len = min(max_len, requested_len)
        if max_len < MIN_PAIR_TOKENS:
            raise RequestError(f"truncate_prompt_tokens: a query and a document need at least {MIN_PAIR_TOKENS}")
        query = self._embedding_prompts.default + query
        pair = self._pair_encoder.encode(query, document, max_len, request.max_document_tokens)
        check_token_ids("prompt", pair.token_ids, self.model)
        submit = Submit(
            route=message.route,
            prompt_token_ids=pair.token_ids,
            output_token_ids=[],
            sampling=request.sampling,
            stop_token_ids=[],
            recovery_timeout=message.recovery_timeout,
            num_second_segment_tokens=pair.num_second_segment_tokens,
        )
        check_submit(submit, self.model, num_choices=1)
        return submit

    def _encode(self, text: str, request: InferenceRequest) -> list[int]:
        self.check_num_chars(text, request)
        return self._encoder.encode(text, _adds_special_tokens(request))

    def _check_task(self, request: InferenceRequest) -> None:
        if request.task != self.model.task:
            raise RequestError(f"{self.model.name} gives {OUTPUTS[self.model.task]}, not {OUTPUTS[request.task]}")

    def _stop_token_ids(self, sampling: SamplingParams, has_grammar: bool) -> list[int]:
        eos_token_ids: set[int] = set()
        # A finished grammar allows only EOS tokens, so `ignore_eos` cannot apply to it.
        if has_grammar or not sampling.ignore_eos:
            eos_token_ids.update(self.model.eos_token_ids)
            if self._encoder.eos_token_id is not None:
                eos_token_ids.add(self._encoder.eos_token_id)
        if has_grammar:
            eos_token_ids.update(self._grammar_eos_token_ids)
        in_vocab = {token_id for token_id in eos_token_ids if token_id < self.model.vocab_size}
        return sorted(in_vocab.union(sampling.stop_token_ids))

    def _plan_reply(self, request: InferenceRequest, prompt: str | list[int]) -> ReplyPlan:
        if request.chat is None:
            return self._planner.plan_completion(request.sampling)
        assert isinstance(prompt, str)
        # Every attempt at a request gets the same call ids, and every turn of a chat gets different ones.
        digest = blake2b(f"{request.sampling.seed} {prompt}".encode(), digest_size=CALL_SALT_BYTES).digest()
        call_salt = int.from_bytes(digest)
        return self._planner.plan_chat(request, prompt, self.template.traits_for(request.chat), call_salt)


def image_digests(request: InferenceRequest) -> list[str]:
    return [part.digest for part in request.chat.image_parts] if request.chat else []


def _adds_special_tokens(request: InferenceRequest) -> bool:
    """A chat template writes the special tokens itself."""
    return request.add_special_tokens and request.chat is None


def _truncate(token_ids: list[int], request: InferenceRequest, model: ModelInfo) -> list[int]:
    """Generation keeps the end of the prompt. An embedding keeps the start, and the closing special token."""
    max_len = request.sampling.truncate_prompt_tokens
    if max_len == TRUNCATE_TO_FIT:
        max_len = _longest_prompt(request.sampling, model)
    if max_len is None or len(token_ids) <= max_len:
        return token_ids
    if request.task == "embed":
        return token_ids[: max_len - 1] + token_ids[-1:]
    return token_ids[-max_len:]


def _longest_prompt(sampling: SamplingParams, model: ModelInfo) -> int:
    """Leaves room for `max_tokens`, up to half the context, since some clients ask for more than all of it."""
    num_reply_tokens = min(sampling.max_tokens or 0, model.max_total_tokens // 2)
    return min(model.max_input_tokens, model.max_total_tokens - num_reply_tokens)
