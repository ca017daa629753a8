"""Which silent children the supervisor kills."""

import pytest

from tests.servers import until
from tokenbus_cli.process import child_handle


def test_a_child_that_gets_no_cpu_for_several_timeouts_is_left_alone(children):
    script = """
report(ready=True, timeout=0.2)
time.sleep(1)
starts.with_name("woke").touch()
beat()
"""
    with children.supervise(["tokenizer"], script):
        until(lambda: children.health_file.with_name("woke").exists() or children.num_starts("tokenizer") > 1)
        assert children.num_starts("tokenizer") == 1


@pytest.mark.parametrize(
    ("fault", "grace"),
    [("die(signal.SIGSTOP)", 3600), ("while True: pass", 3600), ("time.sleep(3600)", 0.2)],
    ids=["stopped", "spinning", "deadlocked"],
)
def test_a_frozen_or_hung_child_is_replaced(children, monkeypatch, fault, grace):
    monkeypatch.setattr(child_handle, "BUSY_GRACE_SECONDS", grace)
    script = f"""
if number > 1:
    beat()
report(ready=True, timeout=0.2)
{fault}
"""
    with children.supervise(["tokenizer"], script):
        until(lambda: children.num_starts("tokenizer") == 2)
