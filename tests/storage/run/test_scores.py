"""Late metrics: what they show and keep, killed at each operation, and against a prune."""

import itertools
from contextlib import suppress

import pytest

import ckptmgr
from ckptmgr import (
    CheckpointManager,
    CheckpointNotFoundError,
    ConfigError,
    StorageError,
    keep_best,
    keep_last,
    keep_unscored,
)
from ckptmgr.storage.run import pins
from tests.support.runs import (
    Actor,
    Killed,
    Watched,
    backend_maker,
    dying_at,
    fake,
    flip_bit,
    interleave,
    leftovers,
    numbers,
    open_run,
    replicated_of,
    save,
    whole_checkpoints,
)

RULE = keep_last(1) | keep_best("wer") | keep_unscored("wer")


@pytest.fixture(params=["disk", "object", "rename"])
def fresh(request, monkeypatch):
    """Makes a run whose checkpoints have these values of `wer`."""
    monkeypatch.setattr(pins, "_PAUSES", (0.0,))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    make = backend_maker(request.param, request)
    return lambda *wers: filled(make(), wers)


def filled(backend, wers):
    for number, wer in enumerate(wers):
        metrics = None if wer is None else {"wer": wer}
        fake(number, metrics=metrics).put(backend, f"checkpoint.{number}")
    return backend


def score(run, number, **metrics):
    return replicated_of(run).set_metrics(number, metrics)


def wers(backend):
    return {c.number: c.metrics.get("wer") for c in whole_checkpoints(backend)}


def test_late_metrics_show_in_every_record_and_leave_the_manifest_alone(store):
    import torch

    with CheckpointManager(store.url, **store.kwargs) as trainer:
        first = trainer.save({"x": 1}, metrics={"loss": 2, "wer": 9})
        trainer.save({"x": 2}, metrics={"wer": 0.5})
        backend = store.open()
        manifest = backend.read("checkpoint.0/manifest.json", 0, 9999)
        with CheckpointManager(store.url, **store.kwargs) as evaluator:
            evaluator.set_metrics(0, {"wer": 0.7, "ppl": float("inf")})
            scored = evaluator.set_metrics(first, {"wer": torch.tensor(0.25)})
        records = [scored, trainer.list()[0], trainer.best("wer"), trainer.verify(0)]
        for record in [*records, trainer.resume({"x": 0}, 0)]:
            assert record == first
            assert record.metrics == {"loss": 2, "wer": 0.25, "ppl": float("inf")}
        assert backend.read("checkpoint.0/manifest.json", 0, 9999) == manifest
        trainer.delete(0)
        assert backend.list("checkpoint.0", recursive=True) == ()
        backend.close()


def test_wrong_arguments_store_nothing(tmp_path):
    manager = CheckpointManager(tmp_path / "a")
    manager.save({"x": 1})
    for metrics in ({"wer": "low"}, {1: 2.0}, [0.1]):
        with pytest.raises(ConfigError, match="metrics"):
            manager.set_metrics(0, metrics)
    with pytest.raises(ConfigError, match="number"):
        manager.set_metrics(None, {"wer": 1})
    for other in (7, CheckpointManager(tmp_path / "b").save({"x": 1})):
        with pytest.raises(CheckpointNotFoundError):
            manager.set_metrics(other, {"wer": 1})
    assert manager.set_metrics(0, {}).metrics == {}
    assert list(tmp_path.glob("*/*/metrics*")) == []


def test_the_later_call_wins_even_if_its_clock_is_behind(memory_store, monkeypatch):
    run = open_run(filled(memory_store.open(), [None]))
    for call in range(12):
        monkeypatch.setattr("time.time_ns", lambda call=call: 1000 - call)
        assert score(run, 0, wer=float(call)).metrics == {"wer": call}


def test_racing_evaluators_lose_no_metric(fresh):
    for seed in range(10):
        backend = fresh(None)
        actors = [Actor(backend, lambda run, n=n: score(run, 0, **{n: 1.0})) for n in "abc"]
        interleave(actors, seed)
        assert [actor.error for actor in actors] == [None] * 3
        assert whole_checkpoints(backend)[0].metrics.keys() == {*"abc"}


def test_keep_unscored_holds_a_checkpoint_until_another_process_has_scored_it(fresh):
    backend = fresh()
    trainer, evaluator = open_run(backend), open_run(backend)
    for step in range(4):
        save(trainer, step, RULE)
    for number, wer in enumerate([0.3, 0.1, float("nan")]):
        score(evaluator, number, wer=wer)
    save(trainer, 4, RULE)
    assert numbers(evaluator) == [1, 3, 4]
    save(trainer, 5, keep_best("wer") | keep_unscored("wer", 2))
    assert numbers(evaluator) == [1, 4, 5]
    assert leftovers(backend) == []
    with pytest.raises(ConfigError, match="The n of keep_unscored"):
        keep_unscored("wer", 0)


def test_a_corrected_score_pushes_no_better_checkpoint_out(memory_store):
    backend = filled(memory_store.open(), [0.5] * 20 + [0.1] + [0.2] + [0.5] * 20)
    trainer = open_run(backend)
    trainer.list()
    score(open_run(backend), 20, wer=0.9)
    save(trainer, rule=keep_last(20) | keep_best("wer"))
    assert numbers(trainer) == [21, *range(23, 43)]


def test_a_save_among_1000_unscored_finds_the_scores_without_a_request_for_each(memory_store):
    watched = Watched(filled(memory_store.open(), [None] * 1000))
    trainer = open_run(watched)
    save(trainer, rule=RULE)
    for number, wer in enumerate([0.3, 0.1, 0.2]):
        score(open_run(watched.inner), number, wer=wer)
    watched.calls.clear()
    save(trainer, rule=RULE)
    assert len(watched.calls) < 130
    assert set(range(1002)) - trainer.catalog.names().finals == {0, 2}


def test_a_damaged_record_warns_and_keeps_its_checkpoint_without_displacing_another(fresh, caplog):
    run = open_run(fresh(0.1, 0.2, 0.3, 0.4))
    score(run, 0, wer=0.9)
    score(run, 2, cer=0.9)
    for number in (0, 2):
        flip_bit(run.backend, f"checkpoint.{number}/metrics.0.json")
    assert run.prune(keep_best("wer")) == []
    assert "checkpoint.0/metrics.0.json fails its checksum" in caplog.text
    assert wers(run.backend) == {0: 0.1, 1: 0.2, 2: 0.3, 3: 0.4}
    assert score(run, 0, wer=0.8).metrics == {"wer": 0.8}
    run.delete(0)
    assert leftovers(run.backend) == []


def test_a_killed_call_has_set_all_its_metrics_or_none(fresh):
    outcomes = []
    for count in itertools.count():
        backend, hook = fresh(None, None), dying_at(count)
        with suppress(Killed):
            score(open_run(Watched(backend, before=hook)), 0, wer=0.1, cer=0.2)
        outcomes.append(len(whole_checkpoints(backend)[0].metrics))
        assert score(open_run(backend), 0, wer=0.3).metrics["wer"] == 0.3
        open_run(backend).prune(keep_last(1))
        assert (wers(backend), leftovers(backend)) == ({1: None}, [])
        if not hook.fired:
            break
    assert (set(outcomes), outcomes) == ({0, 2}, sorted(outcomes))


@pytest.mark.parametrize("dies", [False, True])
def test_a_best_score_that_crosses_a_prune_keeps_its_checkpoint_or_raises(fresh, dies):
    outcomes = set()
    for i in itertools.count():
        for j in itertools.count(1):
            backend = fresh(None, 0.5)
            scorer = Actor(backend, lambda run: score(run, 0, wer=0.1)).step(i)
            if scorer.is_done:
                assert outcomes >= ({True, False} if not dies else {False})
                return
            pruner = Actor(backend, lambda run: run.tidy(keep_best("wer"), None)).step(j)
            was_done = pruner.is_done
            scorer.step(1) if dies else scorer.finish()
            pruner.finish()
            assert pruner.error is None
            if scorer.result is not None:
                assert wers(backend) == {0: 0.1, 1: 0.5}
            elif not dies:
                assert isinstance(scorer.error, CheckpointNotFoundError | StorageError)
            outcomes.add(scorer.result is not None)
            open_run(backend).gc(0)
            assert wers(backend)[1] == 0.5
            assert leftovers(backend) == []
            scorer.finish()
            if was_done:
                break


def test_a_copy_carries_the_records_and_a_second_one_adds_the_new(tmp_path):
    source, target = CheckpointManager(tmp_path / "a"), CheckpointManager(tmp_path / "b")
    source.set_metrics(source.save({"x": 1}), {"wer": 0.3})
    assert ckptmgr.copy_checkpoints(tmp_path / "a", tmp_path / "b")[0].metrics == {"wer": 0.3}
    target.set_metrics(0, {"cer": 1, "wer": 0.2})
    source.set_metrics(0, {"wer": 0.1})
    assert ckptmgr.copy_checkpoints(tmp_path / "a", tmp_path / "b") == []
    assert target.latest().metrics == {"wer": 0.1, "cer": 1}
    folder = (tmp_path / "b" / "checkpoint.0").rename(tmp_path / "best")
    assert ckptmgr.restore(folder, {"x": 0}).metrics == {"wer": 0.1, "cer": 1}


def test_the_release_loads_a_scored_or_rolled_back_one_and_gc_follows_its_prune(
    tmp_path, on_release
):
    manager = CheckpointManager(tmp_path)
    manager.set_metrics(manager.save({"x": 1}), {"wer": 0.1})
    manager.rollback(0)
    snippet = """
        import sys
        manager = ckptmgr.CheckpointManager(sys.argv[1])
        print(manager.load(0), manager.load(), [dict(c.metrics) for c in manager.list()])
        manager.prune(1)
    """
    assert on_release(snippet, tmp_path).strip() == "{'x': 1} {'x': 1} [{}, {'wer': 0.1}]"
    assert [checkpoint.number for checkpoint in manager.list()] == [1]
    assert manager.gc() == [str(tmp_path / "checkpoint.0")]
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.1"]
