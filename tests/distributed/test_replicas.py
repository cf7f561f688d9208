"""State that several ranks hold: who writes it, who downloads it, and when they disagree."""

from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointManager, CoordinationError, PerRank, StateMismatchError
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from tests.support.processes import run_ranks
from tests.support.threads import run_threads
from tests.support.training import assert_same, flip_bit, make_objs, state_of, train
from tests.test_conformance import Vocabulary


def replicated():
    torch.manual_seed(0)
    return {
        "state": {"large": torch.randn(2000, 2000), "small": [torch.randn(999) for _ in range(9)]}
    }


def _save(rank, store, config):
    with CheckpointManager(store.url, **store.kwargs, config=config) as manager:
        first = manager.save_async(replicated()).result()
        return first, manager.save_async(replicated()).result()


@pytest.mark.parametrize("kind", ["disk", "s3"])
@pytest.mark.parametrize("decoupled", [False, True])
def test_writers_share_the_bytes_equally_and_each_reuses_its_own(request, kind, decoupled):
    store = request.getfixturevalue(f"{kind}_store")
    first, second = zip(
        *run_ranks(3, _save, store, {"writer": {"decoupled": decoupled}}), strict=True
    )
    assert len(set(first)) == 1 and first[0].world_size == 3
    shares = [c.stats.bytes_uploaded or c.stats.bytes_written for c in first]
    assert sum(shares) == first[0].nbytes < 1.01 * 16_040_000
    assert max(shares) < 1.05 * min(shares)
    assert all(c.stats.bytes_reused > 0.95 * min(shares) for c in second)
    assert_same(CheckpointManager(store.url, **store.kwargs).load(), replicated())


def test_one_writer_for_each_machine_leaves_the_other_ranks_nothing(tmp_path):
    config = {"writer": {"data_parallel": "machine"}}
    saved = run_threads(
        3, lambda _: CheckpointManager(tmp_path, config=config).save({"x": torch.ones(1 << 20)})
    )
    assert [c.stats.bytes_written for c in saved] == [saved[0].nbytes, 0, 0]


def _resume(rank, store, cache):
    objs = replicated()
    objs["state"]["large"].zero_()
    stats = CheckpointManager(store.url, **store.kwargs, cache_dir=cache).resume(objs).stats
    assert_same(objs, replicated())
    return stats.bytes_downloaded


def test_a_node_downloads_replicated_state_about_once_and_after_a_restart_not_at_all(
    s3_store, tmp_path
):
    saved = CheckpointManager(s3_store.url, **s3_store.kwargs).save(replicated())
    assert 0.99 < sum(run_ranks(3, _resume, s3_store, tmp_path)) / saved.nbytes < 1.1
    assert sum(run_ranks(3, _resume, s3_store, tmp_path)) == 0


class Writes:
    def __init__(self, text):
        self.text = text

    def serialize(self, folder):
        Path(folder, "text").write_text(self.text)

    def deserialize(self, folder):
        self.text = Path(folder, "text").read_text()


@pytest.mark.parametrize(
    ("value", "named"),
    [
        (lambda rank: {"position": rank}, "position"),
        (lambda rank: {"same": torch.ones(3), "noise": torch.full((3,), rank)}, "noise"),
        (lambda rank: {"wide": torch.full((300, 300), rank).t()}, "wide"),
        (lambda rank: {"ragged": torch.ones(rank + 1)}, "ragged"),
        (lambda rank: Writes(str(rank)), "text"),
    ],
)
def test_what_differs_between_ranks_is_refused_unless_it_is_per_rank(tmp_path, value, named):
    def saves(rank):
        manager = CheckpointManager(tmp_path)
        with pytest.raises(StateMismatchError, match=f"(?s){named}.*PerRank"):
            manager.save({"loader": value(rank)})
        assert manager.save({"loader": PerRank(value(rank))}).number == 0
        objs, expected = (
            {"loader": PerRank(value(1 - rank) if named != "ragged" else {})},
            value(rank),
        )
        manager.resume(objs)
        found = objs["loader"].value
        assert_same(*[vars(v) if isinstance(v, Writes) else v for v in (found, expected)])

    run_threads(2, saves)
    assert len(CheckpointManager(tmp_path).load()["loader"]) == 2


def test_buffers_metrics_and_files_are_the_lowest_ranks(tmp_path):
    everyone = [make_objs() | {"words": Vocabulary("ab")} for _ in range(2)]

    def saves(rank):
        everyone[rank]["model"][1].running_mean.fill_(rank + 5)
        return CheckpointManager(tmp_path).save(everyone[rank], metrics={"loss": rank})

    assert [c.metrics for c in run_threads(2, saves)] == [{"loss": 0}] * 2
    assert CheckpointManager(tmp_path).load()["model"]["1.running_mean"].tolist() == [5] * 16


def test_per_rank_state_on_another_world_size_raises_before_anything_changes(tmp_path):
    run_threads(
        2, lambda r: CheckpointManager(tmp_path).save({"x": torch.ones(2), "n": PerRank([r])})
    )

    def resumes(rank):
        objs = {"x": torch.zeros(2), "n": PerRank([9])}
        with pytest.raises(StateMismatchError, match="on_resize"):
            CheckpointManager(tmp_path).resume(objs)
        assert not objs["x"].any()
        objs["n"] = PerRank([9], on_resize=lambda states: [len(states)])
        CheckpointManager(tmp_path).resume(objs)
        return objs["n"].value

    assert run_threads(3, resumes) == [[2]] * 3


@pytest.mark.parametrize("mode", ["ignore", "warn", "fail"])
def test_different_steps_are_ignored_warned_about_or_refused(tmp_path, caplog, mode):
    def saves(rank):
        try:
            manager = CheckpointManager(tmp_path, config={"tag_validation": mode})
            return manager.save({"x": 1}, step=7 if rank < 2 else 8).step
        except CoordinationError as error:
            return str(error)

    results, told = run_threads(3, saves), "7 on ranks 0, 1; 8 on rank 2"
    assert (told in caplog.text) == (mode == "warn")
    assert all(told in result for result in results) if mode == "fail" else results == [7] * 3
    assert len(CheckpointManager(tmp_path).list()) == (mode != "fail")


def _save_own(rank, store):
    manager = CheckpointManager(store.url, **store.kwargs, cache_dir=False)
    for step in range(2):
        manager.save({"own": PerRank(torch.full((4,), step * 10 + rank))}, step=step)


def _resume_own(rank, store):
    own = torch.zeros(4, dtype=torch.int64)
    return CheckpointManager(store.url, **store.kwargs).resume({"own": PerRank(own)}).step, own[0]


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_when_one_rank_finds_damage_all_step_back_to_the_same_checkpoint(request, kind):
    store = request.getfixturevalue(f"{kind}_store")
    run_ranks(3, _save_own, store)
    name = "checkpoint.1/own.rank2.00000.safetensors"
    flip_bit(Path(store.url, name)) if kind == "disk" else store.open().remove(name)
    assert run_ranks(3, _resume_own, store) == [(0, 0), (0, 1), (0, 2)]


def _train_and_save(rank, store):
    objs = make_objs()
    objs["model"] = torch.nn.parallel.DistributedDataParallel(objs["model"])
    expected = []
    with CheckpointManager(store.url, **store.kwargs) as manager:
        for step in range(4):
            expected.append(state_of(train(objs) | {"model": objs["model"].module}))
            future = manager.save_async(objs, step=step, overlap=bool(step % 2))
            # The loop's own collectives go on for as long as any rank's save does.
            while dist.all_reduce(busy := torch.tensor(int(not future.done()))) or busy:
                pass
    return expected


@pytest.mark.parametrize("kind", ["disk", "s3"])
def test_async_saves_run_while_the_loop_does_all_reduces(request, kind):
    store = request.getfixturevalue(f"{kind}_store")
    expected = run_ranks(2, _train_and_save, store)[0]
    manager = CheckpointManager(store.url, **store.kwargs)
    assert_same([manager.load(number) for number in range(4)], expected)


def _save_in_groups(rank, folder):
    pair = dist.new_group([1, 2])
    if rank == 0:
        return CheckpointManager(folder / "alone", process_group=False).save({"x": 0}).world_size
    return (
        CheckpointManager(folder / "pair", process_group=pair).save({"x": PerRank(rank)}).world_size
    )


def test_a_subgroup_or_one_rank_can_save_without_the_others(tmp_path):
    assert run_ranks(3, _save_in_groups, tmp_path) == [1, 2, 2]
    assert CheckpointManager(tmp_path / "pair").load() == {"x": [1, 2]}


def test_only_rank_0_copies_to_the_mirrors(tmp_path, monkeypatch):
    waited, wait = [], ReplicatedRun.wait
    monkeypatch.setattr(ReplicatedRun, "wait", lambda self: (waited.append(self), wait(self)))

    def saves(rank):
        with CheckpointManager(tmp_path / "run", mirrors=[tmp_path / "mirror"]) as manager:
            manager.save_async({"own": PerRank(torch.full((4,), rank))})
        return manager._replicated in waited

    assert run_threads(3, saves) == [True, False, False]
    assert CheckpointManager(tmp_path / "mirror").verify().world_size == 3
