"""The grammars that the tokenizer writes, as a worker follows them."""

import shutil

import transformers

from tests.tokenizer.driver import ProcessorDriver, allowed_token_ids
from tokenbus_common.text.grammar import GrammarCompiler


def test_a_finished_grammar_also_allows_the_tokenizers_eos_token(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    transformers.AutoTokenizer.from_pretrained(folder, eos_token="<300>").save_pretrained(folder)
    driver = ProcessorDriver.for_model(folder)
    submit = driver.process(prompt="a", sampling={"structured_outputs": {"choice": ["b"]}})
    matcher = GrammarCompiler(driver.files, driver.model_info).new_matcher(submit.grammar)
    matcher.consume_tokens(matcher.compute_ff_tokens())
    assert allowed_token_ids(matcher) == submit.stop_token_ids == [300, 332]
