import base64
import random
from urllib.parse import quote

import pytest

from tokenbus_gateway.images import data_url

FILE = random.Random(0).randbytes(1000)
BASE64 = base64.b64encode(FILE).decode()


@pytest.mark.parametrize("slice_chars", [7, 64, 1 << 17])
@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{BASE64}",
        f"data:;base64,{BASE64.rstrip('=')}",
        f" DATA:text/plain;charset=utf-8;BASE64,{BASE64}\n",
        "data:image/jpg;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode()}",
        f"data:image/png;base64,{quote(BASE64, safe='')}",
        f"data:image/png,{quote(FILE)}",
    ],
    ids=["plain", "no padding", "upper case", "line breaks", "URL-safe", "quoted base64", "quoted bytes"],
)
def test_a_url_gives_its_file_wherever_the_slices_end(monkeypatch, url, slice_chars):
    monkeypatch.setattr(data_url, "SLICE_CHARS", slice_chars)
    assert data_url.is_data_url(url)
    assert b"".join(data_url.decode_in_slices(url)) == FILE
    assert data_url.min_file_bytes(url) <= len(FILE)
