import time
from concurrent.futures import ThreadPoolExecutor

from ckptmgr import CheckpointManager
from ckptmgr.storage.replication.mirror import Mirror


def test_the_interval_thins_the_copies_but_not_those_of_a_pin_or_of_wait(tmp_path):
    def open_run(interval):
        config = {"mirror_interval": interval}
        return CheckpointManager(tmp_path / "run", mirrors=[tmp_path / "mirror"], config=config)

    def save(manager):
        manager.save({"value": 1})
        manager._replicated.wait_until_idle()
        return [each.number for each in CheckpointManager(tmp_path / "mirror").list()]

    with open_run(3600) as manager:
        assert [save(manager) for _ in range(4)] == [[0]] * 4
        manager.pin(1)
        manager.wait()
        assert save(manager) == [0, 1, 3]
    with open_run(3600) as manager:
        assert save(manager) == [0, 1, 3, 4]
    with open_run(0.01) as manager:
        time.sleep(0.02)
        assert save(manager) == [0, 1, 3, 4, 5, 6]


def test_a_wait_that_wakes_late_gets_the_result_of_its_own_pass(tmp_path, monkeypatch):
    def wake_late(mirror, ticket):
        mirror.wait_until_idle()
        manager.save({"value": 2})  # As from another thread. The interval holds this one back.
        mirror.wait_until_idle()
        return wait(mirror, ticket)

    options, wait = {"mirrors": [tmp_path / "mirror"]}, Mirror.wait
    with CheckpointManager(tmp_path / "run", config={"mirror_interval": 60}, **options) as manager:
        manager.save({"value": 1})
        with monkeypatch.context() as patch:
            patch.setattr(Mirror, "wait", wake_late)
            manager.wait()
        assert [each.number for each in CheckpointManager(tmp_path / "mirror").list()] == [0]


def test_waits_on_several_threads_report_no_false_lack(tmp_path):
    with CheckpointManager(tmp_path / "run", mirrors=[tmp_path / "mirror"]) as manager:
        manager.save({"value": 1})
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(lambda _: manager.wait(), range(60))) == [None] * 60
