import time

from ckptmgr import CheckpointManager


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
