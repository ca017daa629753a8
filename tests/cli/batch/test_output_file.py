from contextlib import closing

import pytest

from tokenbus_cli.batch.output_file import OutputFile, Result
from tokenbus_common.errors import FatalError

FIRST = Result("1", "first", response={"status_code": 200, "body": "北"})
SECOND = Result("2", "second", error={"code": "timeout", "message": "late"})
THIRD = Result("3", 3, response={"status_code": 200, "body": {}})


def test_a_kill_at_any_byte_loses_only_the_cut_line(tmp_path):
    path = tmp_path / "results"
    line = SECOND.encode()
    for length in range(len(line) + 1):
        path.write_bytes(FIRST.encode() + line[:length])
        kept = [FIRST, SECOND] if length >= len(line.rstrip()) else [FIRST]
        with closing(OutputFile(path)) as output:
            assert list(output.recover(drop_failed=False)) == kept
            output.append(THIRD)
        assert path.read_bytes() == b"".join(result.encode() for result in [*kept, THIRD])


@pytest.mark.parametrize("drop_failed", [False, True])
@pytest.mark.parametrize("contents", ["my notes", '{"custom_id": "a", "body": {}}', "{\n}\n"])
def test_another_kind_of_file_is_refused_and_left_alone(tmp_path, contents, drop_failed):
    path = tmp_path / "results"
    path.write_text(contents)
    with closing(OutputFile(path)) as output, pytest.raises(FatalError, match=r"line 1 of .* is no batch result"):
        list(output.recover(drop_failed=drop_failed))
    assert path.read_text() == contents
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("drop_failed", [False, True])
def test_a_second_run_cannot_write_to_the_same_file(tmp_path, drop_failed):
    with closing(OutputFile(tmp_path / "results")) as output:
        list(output.recover(drop_failed=drop_failed))
        with pytest.raises(FatalError, match="another run"):
            OutputFile(tmp_path / "results")


def test_a_failures_text_cannot_control_the_terminal():
    result = Result("1", "a", response={"status_code": 400, "body": {"error": {"message": "bad\x1b[2J\nrow"}}})
    assert result.describe_failure() == "custom_id 'a': HTTP 400: bad [2J row"
