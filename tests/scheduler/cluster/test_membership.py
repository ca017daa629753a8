"""Which workers may form a group, and who is listed in the cluster's status."""

from tests.scheduler.driver import Driver, hello
from tokenbus_common.protocol.control import ClusterStatus, Evict, MemberLeft, Ready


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
