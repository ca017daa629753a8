import json

import pytest


@pytest.fixture
def real_bus(real_server):
    """The address of `real_server`'s bus. Commands need it by name, since other servers may run on this host."""
    (line,) = [line for line in real_server.process.output().splitlines() if "opening the bus" in line]
    return json.loads(line)["bus"]
