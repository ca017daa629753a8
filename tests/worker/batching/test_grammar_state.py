"""The bitmasks along a draft, against those of a matcher that has seen no draft."""

import random

import pytest
from llguidance import LLExecutor

from tokenbus_common.model.files import ModelFiles
from tokenbus_common.model.info import read_model_info
from tokenbus_common.model.vocabulary import read_tokenizer
from tokenbus_common.settings import ModelSettings
from tokenbus_common.text.grammars.compiler import GrammarCompiler
from tokenbus_worker.batching.grammar_state import GrammarState

# A word may end in two ways, by how it began, so the lexer's state alone does not decide the bitmask.
BRACKETS = 'start: ("(" WORD ")" | "[" WORD "]")+\nWORD: /[a-c]+/'
NO_ROLLBACK = 'start: (word "!")+\nword[max_tokens=3]: /[a-c]+/'


@pytest.fixture(scope="module")
def files(tiny_model):
    return ModelFiles(str(tiny_model), None)


@pytest.fixture(scope="module")
def compiler(files):
    return GrammarCompiler(files, read_model_info(files, "", ModelSettings()))


@pytest.mark.parametrize("grammar", [BRACKETS, NO_ROLLBACK])
def test_drafts_change_no_bitmask(files, compiler, grammar):
    rng = random.Random(0)
    alphabet = read_tokenizer(files).encode("()[]abc!").ids
    state = GrammarState(compiler.new_matcher(grammar), compiler.vocab_size, position=0)
    plain = compiler.new_matcher(grammar)
    num_accepted = 0
    for _ in range(400):
        draft = state.set_draft(rng.choices(alphabet, k=3))
        token_ids = []
        for bitmask, draft_token_id in zip(state.compute_bitmasks(), [*draft, None], strict=True):
            assert bitmask == plain.compute_bitmask()
            allowed = plain.compute_logit_bias()
            token_ids.append(rng.choice([token_id for token_id in alphabet if allowed[token_id]]))
            assert plain.consume_token(token_ids[-1])
            if token_ids[-1] != draft_token_id:
                break
            num_accepted += 1
        state.advance(token_ids)
    assert num_accepted > 20
    assert state.failed_position is None


def test_a_draft_is_cut_where_the_grammar_forbids_it(files, compiler):
    draft = read_tokenizer(files).encode("(ab](").ids
    state = GrammarState(compiler.new_matcher(BRACKETS), compiler.vocab_size, position=0)
    assert state.set_draft(draft) == draft[:3]


@pytest.mark.parametrize(("sampled", "failed_position"), [("ax", 1), ("b", None)])
def test_a_failure_after_a_draft_token_counts_only_if_that_token_is_accepted(files, compiler, sampled, failed_position):
    tokenizer = read_tokenizer(files)
    rules = " | ".join(f'"x" "{number}"' for number in range(2500))  # more than llguidance takes in one row
    state = GrammarState(compiler.new_matcher(f'start: "b"+ | "a" ({rules})'), compiler.vocab_size, position=0)
    assert state.set_draft(tokenizer.encode("a").ids)
    state.compute_bitmasks()
    assert state.failed_position == 1
    state.advance(tokenizer.encode(sampled).ids)
    state.compute_bitmasks()
    assert state.failed_position == failed_position


def test_bitmasks_from_several_threads_are_those_from_one(files, compiler):
    tokenizer = read_tokenizer(files)
    rules = " | ".join(f'"x" "{number}"' for number in range(2500))
    cases = [(BRACKETS, ""), (BRACKETS, "(a"), (f'start: "a" ({rules})', "a"), ('start: "b"', "b"), (BRACKETS, "[a")]
    states = []
    expected = []
    for grammar, text in cases:
        token_ids = tokenizer.encode(text).ids
        states.append(GrammarState(compiler.new_matcher(grammar), compiler.vocab_size, position=0))
        states[-1].advance(token_ids)
        plain = compiler.new_matcher(grammar)
        plain.consume_tokens(token_ids)
        expected.append(plain.compute_bitmask())
    bitmasks = GrammarState.compute_next_bitmasks(states, LLExecutor(2))
    assert [row.tobytes() for row in bitmasks] == expected
    assert [state.failed_position for state in states] == [None, None, 1, None, None]
