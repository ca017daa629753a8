"""Which workers may form a group, and who is listed in the cluster's status."""

import pytest

from tests.scheduler.driver import Driver, hello
from tokenbus_common.protocol.control import ClusterStatus, Evict, InitProcessGroup, MemberLeft, Ready


def test_a_worker_with_other_weights_is_refused_for_good():
    driver = Driver()
    driver.register_rank("worker", weights_digest="other")
    (evict,) = driver.take(Evict)
    assert evict.final
    assert "weights differ" in evict.reason


def test_the_other_ranks_of_a_lost_rank_must_join_again():
    driver = Driver()
    for rank in range(2):
        driver.register_rank(f"rank{rank}", group="group", rank=rank, world_size=2)
    driver.send("rank1", MemberLeft(reason=""))
    (evict,) = driver.take(Evict, "rank0")
    assert not evict.final


def test_an_operator_gets_the_status_and_is_not_listed_in_it():
    driver = Driver().add_worker()
    driver.send("operator", hello("operator"), Ready())
    (status,) = driver.take(ClusterStatus, "operator")
    assert {member.role for member in status.members} == {"scheduler", "gateway", "detokenizer", "worker"}
    driver.send("operator", MemberLeft(reason=""))
    assert "operator" not in driver.scheduler.membership.members


def register_rank_of_two(driver, name, rank, group_settings):
    driver.register_rank(name, group="host:29500", rank=rank, world_size=2, group_settings=group_settings)


@pytest.mark.parametrize(
    ("group_settings", "difference"),
    [
        ({"--dtype": "float32", "--speculate": "4"}, "--dtype is float32 here and bfloat16 at rank 0"),
        ({"--dtype": "bfloat16"}, "--speculate is unset here and 4 at rank 0"),
        ({"--dtype": "bfloat16", "--speculate": "4", "--quantize": "int8"}, "--quantize is int8 here and unset at"),
    ],
)
def test_ranks_with_different_settings_form_no_group(group_settings, difference):
    driver = Driver()
    agreed = {"--dtype": "bfloat16", "--speculate": "4"}
    register_rank_of_two(driver, "first", 0, agreed)
    register_rank_of_two(driver, "different", 1, group_settings)
    assert driver.take(InitProcessGroup) == []
    (evict,) = driver.take(Evict, "different")
    assert evict.final
    assert difference in evict.reason

    register_rank_of_two(driver, "corrected", 1, agreed)
    assert len(driver.take(InitProcessGroup)) == 2


def test_separate_groups_may_have_different_settings():
    driver = Driver()
    for dtype in ("float32", "bfloat16"):
        driver.register_rank(dtype, group_settings={"--dtype": dtype})
    assert len(driver.take(InitProcessGroup)) == 2


def test_a_group_that_restarts_with_new_settings_may_retry_until_its_old_ranks_time_out():
    driver = Driver()
    for rank in range(2):
        register_rank_of_two(driver, f"old{rank}", rank, {"--dtype": "float32"})
    register_rank_of_two(driver, "new", 1, {"--dtype": "bfloat16"})
    (evict,) = driver.take(Evict, "new")
    assert not evict.final
