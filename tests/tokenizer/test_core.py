import pytest

from tests.servers import REAL_MODEL
from tests.tokenizer.driver import CoreDriver
from tokenbus_common.errors import FatalError


@pytest.fixture(scope="module")
def driver():
    return CoreDriver(REAL_MODEL)


def test_a_large_prompt_is_answered_later_and_a_small_one_at_once(driver):
    assert driver.send(prompt="word " * 20000) == []
    assert [message.type for message in driver.send(prompt="word")] == ["submit"]
    assert "20001 tokens" in driver.wait()[0].message


def test_a_bad_request_fails_with_its_code_and_cause(driver):
    failed = driver.answer(prompt="")
    assert failed.code == "invalid_request"
    assert "empty" in failed.message


def test_a_local_copy_of_another_model_is_refused(tiny_model):
    with pytest.raises(FatalError, match=r"refused: the config or tokenizer .* differs"):
        CoreDriver(REAL_MODEL, local_copy=str(tiny_model))


@pytest.mark.parametrize(
    ("structured_outputs", "cause"),
    [({"regex": "("}, "cannot be used"), ({"json": {"type": "nonsense"}}, "nonsense")],
)
def test_a_broken_grammar_is_refused(driver, structured_outputs, cause):
    assert cause in driver.answer(prompt="a", sampling={"structured_outputs": structured_outputs}).message


def test_a_grammar_that_is_slow_to_compile_is_refused(driver, monkeypatch):
    monkeypatch.setattr("tokenbus_tokenizer.grammars.MAX_COMPILE_SECONDS", -1)
    assert "to compile" in driver.answer(prompt="a", sampling={"structured_outputs": {"json_object": True}}).message
