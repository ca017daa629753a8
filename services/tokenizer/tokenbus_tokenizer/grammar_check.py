"""The sandbox's job for a grammar: to do with it what a worker does before a sequence's first token."""

from tokenbus_common.errors import MAX_CAUSE_CHARS
from tokenbus_common.model.files import ModelFiles
from tokenbus_common.protocol.model_info import ModelInfo
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_tokenizer.sandbox.job import Handler


def load_grammar_check(files: ModelFiles, model: ModelInfo) -> Handler:
    """The handler takes a grammar, and returns llguidance's error message, or nothing if the grammar is valid."""
    compiler = GrammarCompiler(files, model)

    def check(grammar: bytes) -> bytes:
        matcher = compiler.new_matcher(grammar.decode())  # This also computes the first mask.
        return matcher.get_error()[:MAX_CAUSE_CHARS].encode()

    # Whatever llguidance sets up at its first use must not count against every job.
    check(b'start: %json {"type": "object"}')
    return check
