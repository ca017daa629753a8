"""Children that start while the supervisor still reads the model."""

from contextlib import suppress

import psutil

from tests.servers import until
from tokenbus_common.errors import FatalError


def test_an_early_child_is_kept_and_the_others_join_it(children):
    supervisor = children.supervisor([children.spec("worker")], "beat()")
    with supervisor.starting_early():
        until(lambda: children.num_starts("worker"))
    supervisor.add([children.spec("detokenizer")])
    with children.run(supervisor):
        until(children.announced.is_set)
    assert (children.num_starts("worker"), children.num_starts("detokenizer")) == (1, 1)


def test_a_model_that_cannot_be_read_leaves_no_child(children):
    others = set(psutil.Process().children())
    supervisor = children.supervisor([children.spec("worker")], "beat(ready=False)")
    with suppress(FatalError), supervisor.starting_early():
        (worker,) = set(psutil.Process().children()) - others
        raise FatalError("no such model")
    assert not worker.is_running()
