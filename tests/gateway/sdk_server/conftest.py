import pytest

from tokenbus_common.bus.keys import generate_keys


@pytest.fixture(params=["plain", "encrypted"])
def key_folder(request, tmp_path):
    if request.param == "plain":
        return None
    generate_keys(tmp_path)
    return tmp_path
