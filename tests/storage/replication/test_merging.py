"""Late metrics and rollbacks in a run with a mirror."""

import itertools
from contextlib import closing, suppress

import pytest

from ckptmgr import CheckpointError, StorageError, keep_best, keep_last, keep_unscored
from ckptmgr.pipeline.save.rollback import Rollback
from ckptmgr.storage.replication import mirror, replicated_run
from ckptmgr.storage.run import pins
from tests.support.runs import (
    PLAIN,
    SERIAL,
    Killed,
    Watched,
    at_operation,
    backend_maker,
    dying_at,
    fake,
    leftovers,
    open_run,
    replicated_of,
    save_to,
    whole_checkpoints,
)

RULE = keep_last(1) | keep_best("wer") | keep_unscored("wer")


@pytest.fixture
def kind():
    """tests/ecosystem/test_mirrored_sweeps.py runs these tests on the other backends."""
    return "object"


@pytest.fixture
def pair(kind, request, monkeypatch):
    """Makes a primary and a mirror that both hold `count` checkpoints."""
    monkeypatch.setattr(pins, "_PAUSES", (0.0,))
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    make = backend_maker(kind, request)

    def both(count=0):
        backends = make(), make()
        for number, checkpoint in enumerate(map(fake, range(count))):
            for backend in backends:
                checkpoint.put(backend, f"checkpoint.{number}")
        return backends

    return both


def joined(backends, hook=None, keep=RULE):
    """A manager's storage on these backends. `hook` comes before each operation on either."""
    by_url = {backend.url: Watched(backend, before=hook) for backend in backends}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicated_run, "open_backend", lambda url, **options: by_url[url])
        first, *others = by_url
        return closing(
            replicated_run.ReplicatedRun(first, keep=keep, mirrors=others, config=SERIAL)
        )


def score(backend, number, **metrics):
    replicated_of(open_run(backend)).set_metrics(number, metrics)


def metrics_in(backend):
    return {c.number: c.metrics for c in whole_checkpoints(backend)}


@pytest.mark.parametrize("scored_at", [0, 1], ids=["primary", "mirror"])
def test_scores_in_one_location_prune_both(pair, scored_at):
    backends = pair()
    with joined(backends) as run:
        for step in range(3):
            save_to(run, step)
        run.wait()
        for number, wer in enumerate([0.3, 0.1, 0.2]):
            score(backends[scored_at], number, wer=wer)
        save_to(run, 3)
        run.wait()
    assert list(map(metrics_in, backends)) == [{1: {"wer": 0.1}, 3: {}}] * 2


def test_records_under_one_number_are_merged_both_ways_and_the_later_call_wins(pair):
    backends = pair(3)
    for _ in range(3):
        score(backends[0], 0, wer=0.9, ours=1.0)
    score(backends[1], 0, wer=0.1, theirs=1.0)
    score(backends[0], 1, wer=0.5)
    merged = {"wer": 0.1, "ours": 1, "theirs": 1}
    with joined(backends) as run:
        assert run.best("wer").metrics == merged
        assert [checkpoint.number for checkpoint in run.prune()] == [1]
    assert list(map(metrics_in, backends)) == [{0: merged, 2: {}}] * 2


def test_a_mirror_that_is_down_fails_no_call_and_gets_the_score_later(pair):
    backends = pair(1)
    down = Watched(backends[1], before=lambda *_: (_ for _ in ()).throw(StorageError("down")))
    with joined([backends[0], down]) as run:
        assert run.set_metrics(0, {"wer": 0.1}).metrics == {"wer": 0.1}
    with joined(backends) as run:
        run.wait()
    assert metrics_in(backends[1]) == {0: {"wer": 0.1}}


def test_one_that_only_the_mirror_holds_is_scored_there(pair):
    backends = pair(2)
    open_run(backends[0]).delete(0)
    with joined(backends) as run:
        run.set_metrics(0, {"wer": 0.1})
    assert list(map(metrics_in, backends)) == [{1: {}}, {0: {"wer": 0.1}, 1: {}}]


def set_and_prune(run):
    run.set_metrics(0, {"wer": 0.3})
    run.prune()


def test_a_kill_in_a_call_or_a_merge_never_loses_the_best(pair):
    for count in itertools.count():
        backends, hook = pair(3), dying_at(count)
        score(backends[1], 1, wer=0.1)
        with joined(backends, hook) as run, suppress(Killed):
            set_and_prune(run)
        with joined(backends) as run:
            run.gc(0)
            with suppress(CheckpointError):
                run.set_metrics(0, {"wer": 0.3})
            run.prune()
        assert list(map(metrics_in, backends)) == [{1: {"wer": 0.1}, 2: {}}] * 2
        assert list(map(leftovers, backends)) == [[], []]
        if not hook.fired:
            break


def test_a_best_score_on_the_mirror_survives_a_prune_at_whichever_operation_it_comes(pair):
    for count in itertools.count():
        backends, returned = pair(2), []
        score(backends[0], 1, wer=0.5)

        def evaluate(backends=backends, returned=returned):
            with suppress(CheckpointError):
                returned.append(score(backends[1], 0, wer=0.1))

        with joined(backends, hook := at_operation(count, evaluate), keep_best("wer")) as run:
            run.prune()
            assert not returned or run.best("wer").number == 0
        if not hook.fired:
            break


def test_a_killed_rollback_is_whole_or_absent_in_both_and_a_restart_mirrors_it(pair, monkeypatch):
    # The pass then runs within `wait`, where the kill reaches the test.
    monkeypatch.setattr(mirror.Mirror, "wake", ticket_only)
    for count in itertools.count(step=3):
        backends, hook = pair(2), dying_at(count)
        with joined(backends, hook, keep=1) as run, suppress(Killed):
            Rollback(PLAIN, run, 0).run()
            run.wait()
        with joined(backends, keep=None) as run:
            run.gc(0)
            run.wait()
        ours, theirs = ([(c.id, c.step) for c in whole_checkpoints(b)] for b in backends)
        assert ours == theirs and [step for _, step in ours] in ([0, 1], [0, 1, 0])
        if not hook.fired:
            assert len(ours) == 3
            break


def ticket_only(self, *, thorough=False):
    self._asked += 1
    self._thorough |= thorough
    return self._asked
