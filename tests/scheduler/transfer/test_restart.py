"""What a new scheduler takes over from its workers, and how a reset reaches those that were away."""

from tests.scheduler.transfer.fleet import PROMPT, Fleet
from tests.simulation.toy_model import WELCOME
from tokenbus_common.protocol.operator import ResetCache
from tokenbus_scheduler.kv_cache.epoch_file import EpochFile


def mirror_with_prompt():
    fleet = Fleet().join("a")
    fleet.submit(PROMPT, max_tokens=1)
    fleet.run("a")
    return fleet.mirrors["a"]


def num_cached_tokens(fleet):
    fleet.submit(PROMPT, max_tokens=1)
    fleet.deliver()
    (start,) = [start for starts in fleet.admitted.values() for start in starts]
    return start


def test_a_stream_waits_a_moment_for_the_worker_that_has_its_blocks():
    fleet = Fleet().join("b")
    fleet.submit(PROMPT[:100], max_tokens=100, output=PROMPT[100:])
    fleet.deliver()
    assert fleet.scheduler.poll_timeout() < 0.1
    fleet.now += 0.2
    fleet.join("a", mirror_with_prompt()).deliver()
    assert (fleet.admitted["a"], fleet.admitted["b"]) == ([160], [])
    assert fleet.counted() == {}


def test_a_stream_whose_worker_does_not_come_back_is_computed_again():
    fleet = Fleet().join("b")
    fleet.submit(PROMPT[:100], max_tokens=100, output=PROMPT[100:])
    fleet.now += 0.6
    assert fleet.counted() == {"num_tokens": 160}


def test_a_reset_reaches_an_absent_worker_through_one_that_saw_it():
    earlier = Fleet().join("witness")
    earlier.send("operator", ResetCache(unix_time=1000))
    earlier.deliver()
    for order in (1, -1):
        fleet = Fleet()
        for name, mirror in [("absent", mirror_with_prompt()), ("witness", earlier.mirrors["witness"])][::order]:
            fleet.join(name, mirror)
        fleet.deliver()
        assert fleet.mirrors["absent"].inventory().hashes == {}
        assert num_cached_tokens(fleet) == 0


def test_a_reset_reaches_an_absent_worker_through_the_schedulers_file(tmp_path):
    file = EpochFile(tmp_path, "model")

    def restarted():
        return Fleet(welcome=WELCOME.model_copy(update={"cache_epoch": file.read()})).join("a", mirror_with_prompt())

    assert num_cached_tokens(restarted()) == 160
    Fleet(store_epoch=file.write).send("operator", ResetCache(unix_time=1000))
    assert num_cached_tokens(restarted()) == 0
    assert EpochFile(tmp_path, "another model").read() == 0


def test_a_running_sequences_blocks_are_evicted_last_after_a_restart():
    earlier = Fleet().join("a", num_blocks=22)
    for prompt in (PROMPT, [1] * 161):
        earlier.submit(prompt, max_tokens=1)
        earlier.run("a")
    mirror = earlier.mirrors["a"]
    mirror.mark_recent(list(mirror.inventory().hashes["full"]["device"])[:10])
    fleet = Fleet().join("a", mirror, num_blocks=22)
    for prompt in ([2] * 100, PROMPT):
        fleet.submit(prompt, max_tokens=1)
        fleet.run("a")
    assert fleet.admitted["a"] == [0, 160]
