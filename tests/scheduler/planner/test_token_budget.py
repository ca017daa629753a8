"""A group's token budget after its worker ran out of memory."""

from tests.scheduler.driver import Driver
from tokenbus_common.protocol.steps import Step
from tokenbus_scheduler.planner.token_budget import DOUBLING_SECONDS


def test_a_lowered_budget_doubles_at_intervals_up_to_the_limit():
    driver = Driver().add_worker(max_batch_tokens=24, initial_batch_tokens=5)
    driver.submit(list(range(150)), 1)
    sizes = []
    for seconds in (1, DOUBLING_SECONDS, 1, DOUBLING_SECONDS, DOUBLING_SECONDS, DOUBLING_SECONDS, 0):
        sizes += [sum(step.num_scheduled_tokens) for step in driver.take(Step)]
        driver.now += seconds
        driver.complete_step([])
    assert sizes == [5, 5, 5, 10, 10, 20, 24, 24]
