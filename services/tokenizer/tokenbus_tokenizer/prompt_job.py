"""The sandbox's job for a large request: to run the InputProcessor on it."""

import sys

from tokenbus_common.errors import RequestError
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.codec import decode, encode
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.protocol.scheduling import Encode, Failed
from tokenbus_tokenizer.sandbox.job import Handler

# Enough for the token ids of the largest request. Detokenizing can turn a few bytes into many more.
MAX_RESULT_BYTES = 96 << 20


def load_prompt_job(files: ModelFiles, model: ModelInfo, trust_remote_code: bool) -> Handler:
    """The handler takes a packed Encode, and returns a packed Submit, DirectResult or Failed."""
    if not trust_remote_code:  # A repository's code may need torch.
        sys.modules["torch"] = None  # type: ignore[assignment]  # transformers would import it: 2 s and 200 MB.
    from tokenbus_tokenizer.input_processor import InputProcessor

    processor = InputProcessor(files, model, trust_remote_code)

    def process(packed: bytes) -> bytes:
        message = decode(packed)
        assert isinstance(message, Encode)
        try:
            result = encode(processor.process(message, processor.render(message.request)))
            if len(result) > MAX_RESULT_BYTES:
                raise RequestError(f"the result has {len(result)} bytes; the limit is {MAX_RESULT_BYTES}")
        except RequestError as error:
            return encode(Failed(attempt=message.route.attempt, code=error.code, message=str(error)))
        return result

    return process
