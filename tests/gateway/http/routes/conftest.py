import pytest

from tokenbus import Client


@pytest.fixture
def sdk(real_server):
    with Client(real_server.sdk) as client:
        yield client
