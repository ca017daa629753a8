import json

import pytest

from tests.cli.batch.jobs import line_for, write_lines
from tokenbus_cli.batch import input_file
from tokenbus_cli.batch.input_file import InvalidLine, Request, read_rows

LINES = [line_for("Tromsø 北"), line_for("one\u2028line"), line_for(3)]


def rows_of(path):
    return [row for _, row in read_rows(path)]


@pytest.mark.parametrize(
    "saved",
    [
        ("\r\n".join(LINES) + "\r\n\r\n").encode("utf-8-sig"),
        "\r".join(LINES).encode(),
        "\n \t\n".join(LINES).encode(),
        b"".join(f"{line}\n".encode("utf-8-sig") for line in LINES),
    ],
    ids=["Windows", "old Mac", "blank lines", "joined files"],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, saved):
    (tmp_path / "saved").write_bytes(saved)
    rows = rows_of(tmp_path / "saved")
    assert [row.custom_id for row in rows] == ["Tromsø 北", "one\u2028line", 3]
    assert rows == rows_of(write_lines(tmp_path / "clean", LINES))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"custom_id": "a"', "not JSON"),
        (b"[1]", "not a JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (line_for("é").encode("cp1252"), "not UTF-8"),
        (line_for(None).encode(), "needs a custom_id"),
        (line_for("a", method="GET").encode(), "must be POST"),
        (line_for("a", url="v1/completions").encode(), "must be a path"),
        (line_for("a", body="text").encode(), "body must be"),
        (line_for("a" * 500_000).encode(), "longer than the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_line_is_named_and_spares_the_next(tmp_path, monkeypatch, line, cause):
    monkeypatch.setattr(input_file, "MAX_LINE_CHARS", 200_000)
    (tmp_path / "jobs").write_bytes(b"\n" + line + b"\n" + line_for("next").encode())
    wrong, following = rows_of(tmp_path / "jobs")
    assert isinstance(wrong, InvalidLine)
    assert wrong.message.startswith("line 2: ")
    assert cause in wrong.message
    assert isinstance(following, Request)


def test_a_row_that_asks_for_a_stream_gets_a_whole_reply(tmp_path):
    body = {"prompt": "a", "stream": True, "stream_options": {"include_usage": True}}
    (row,) = rows_of(write_lines(tmp_path / "jobs", [line_for("a", body=body)]))
    assert json.loads(row.body) == {"prompt": "a"}
