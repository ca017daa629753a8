import pytest

from tests.deploy.api_server import run_api_server


@pytest.fixture(scope="session")
def api_server(tmp_path_factory):
    with run_api_server(tmp_path_factory.mktemp("kubernetes")) as server:
        yield server
