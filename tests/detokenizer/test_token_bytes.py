import pytest
from tokenizers import Tokenizer, decoders, models

from tokenbus_common.errors import FatalError
from tokenbus_detokenizer.token_bytes import TokenBytes


def test_an_unsupported_decoder_is_refused_by_name():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.decoder = decoders.WordPiece()
    with pytest.raises(FatalError, match="WordPiece"):
        TokenBytes(tokenizer)
