import os

import pytest
import structlog
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when a kernel is defined

from tests.models import save_tiny_model
from tests.servers import REAL_MODEL, Processes


@pytest.fixture(scope="session", autouse=True)
def own_weight_cache(tmp_path_factory):
    """Keeps workers out of the user's weight cache, in this process and in those that it starts."""
    folder = tmp_path_factory.mktemp("weight-cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TOKENBUS_WEIGHT_CACHE_DIR", str(folder))
        patch.setattr("tokenbus_worker.startup.weight_cache.default_cache_dir", lambda: folder)
        yield


@pytest.fixture(autouse=True)
def default_logging():
    """The simulation raises the log's level, which would hide lines from later tests."""
    structlog.reset_defaults()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def real_server(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("real")) as started:
        yield started.gateway("serve", REAL_MODEL, "--device", "cpu", "--json-output").ready()


@pytest.fixture
def openai_client(real_server):
    import openai  # the GPU's checks run without it

    # Strict: every reply is validated against the package's own types.
    return openai.OpenAI(
        base_url=f"{real_server.url}/v1", api_key="none", max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def processes(tmp_path):
    with Processes(tmp_path) as started:
        yield started
