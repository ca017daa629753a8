"""How the supervisor passes its children's output on."""

from tests.servers import until
from tokenbus_common.logs import flush_logs


def test_the_lines_of_two_children_do_not_mix(children, capfd):
    script = """
for _ in range(50):
    os.write(2, str(group).encode())
    time.sleep(0.002)
os.write(2, b"\\n")
beat()
"""
    with children.supervise(["worker"], script, workers=2):
        until(children.announced.is_set)
    flush_logs()
    assert {"1" * 50, "2" * 50} <= set(capfd.readouterr().err.splitlines())
