import functools

import pytest

from tests.tokenizer.driver import ProcessorDriver


@pytest.fixture(scope="session")
def with_template(tiny_model, tmp_path_factory):
    @functools.cache
    def make_driver(template, **settings):
        path = tmp_path_factory.mktemp("template") / "template.jinja"
        path.write_text(template)
        return ProcessorDriver.for_model(tiny_model, chat_template=path, **settings)

    return make_driver
