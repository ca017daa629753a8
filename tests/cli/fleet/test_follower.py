"""When a changed config file comes into force."""

import itertools

import pytest

from tokenbus_cli.fleet.follower import ConfigFollower
from tokenbus_cli.fleet.reader import CommandLine, read_config

TENANT = '[tenants.a]\nkeys-file = "keys"\n'


class Followed:
    def __init__(self, folder):
        self.file = folder / "tokenbus.toml"
        self.keys_file = folder / "keys"
        self.file.write_text(TENANT)
        self.keys_file.write_text("old")
        command = CommandLine({}, ("org/model",), config_file=self.file, private_bus="ipc:///tmp/private")
        self.follower = ConfigFollower(command, read_config(command))
        self.seconds = itertools.count()
        self.poll(2)

    def poll(self, num_times, at_once=False):
        return [self.follower.poll(next(self.seconds), at_once) for _ in range(num_times)]


@pytest.fixture
def followed(tmp_path):
    return Followed(tmp_path)


def test_a_change_counts_once_it_has_stood_for_one_check(followed):
    followed.file.write_text("")  # as an editor leaves it while it saves
    assert followed.poll(1) == [False]
    followed.file.write_text(f"threads = 1\n{TENANT}")
    assert followed.poll(3) == [False, True, False]
    assert followed.follower.problem is None


def test_a_keys_file_is_followed_too_and_a_hangup_reads_at_once(followed):
    followed.keys_file.write_text("newer")
    assert followed.poll(2) == [False, True]
    followed.keys_file.write_text("newest")
    assert followed.poll(1, at_once=True) == [True]
    assert followed.follower.config.tenants["a"].keys == ("newest",)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[", "not valid TOML"),
        (f"port = 1\n{TENANT}", "port can change only with a restart"),
        ("", "anyone could use the server"),
        (None, "No such file"),
    ],
)
def test_a_wrong_edit_changes_nothing_until_it_is_mended(followed, text, cause):
    config = followed.follower.config
    followed.file.unlink()
    if text is not None:
        followed.file.write_text(text)
    assert not any(followed.poll(3))
    assert followed.follower.config == config
    assert cause in followed.follower.problem
    followed.file.write_text(TENANT)
    followed.poll(2)
    assert followed.follower.problem is None


def test_an_unforeseen_error_in_reading_is_a_problem_like_any_other(followed, monkeypatch):
    monkeypatch.setattr("tokenbus_cli.fleet.follower.read_config", lambda _: int("unforeseen"))
    assert followed.poll(1, at_once=True) == [False]
    assert "ValueError" in followed.follower.problem
