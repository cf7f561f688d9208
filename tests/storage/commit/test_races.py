"""Writers, collectors, pruners, pinners and readers, interleaved at every storage operation."""

import itertools
import threading

import pytest

from ckptmgr.errors import CheckpointError, CheckpointNotFoundError, StorageError
from ckptmgr.retention import keep_last
from ckptmgr.storage.commit import numbering
from ckptmgr.storage.io.contents import reading
from ckptmgr.storage.run import pins
from tests.support.runs import (
    SERIAL,
    SHARD,
    Actor,
    backend_maker,
    fake,
    interleave,
    leftovers,
    numbers,
    open_run,
    save,
    whole_checkpoints,
)

LAST = keep_last(1)


@pytest.fixture(params=["disk", "object", "rename"])
def fresh(request, monkeypatch):
    # Time stands still for an actor that is held, so waiting for another is of no use.
    monkeypatch.setattr(pins, "_PAUSES", (0.0,))
    monkeypatch.setattr(numbering, "_LONGEST_PAUSE", 0.0)
    # These tests lose no power, and they make thousands of saves.
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    make = backend_maker(request.param, request)

    def with_checkpoints(count):
        backend = make()
        for number in range(count):
            fake(number).put(backend, f"checkpoint.{number}")
        return backend

    return with_checkpoints


def held_at_each(fresh, count, script):
    """For each operation of `script`: a new backend, and the actor held just before it."""
    for held in itertools.count():
        backend = fresh(count)
        actor = Actor(backend, script).step(held)
        if actor.is_done:
            assert actor.error is None
            return
        yield backend, actor


def crossings(fresh, count, first, second):
    """All orders in which `first` runs a while, `second` runs a while, and then each ends."""
    for i in itertools.count():
        for j in itertools.count(1):
            backend = fresh(count)
            one = Actor(backend, first).step(i)
            if one.is_done:
                return
            other = Actor(backend, second).step(j)
            was_done = other.is_done
            yield backend, one, other
            if was_done:
                break


def read_newest(run):
    for found in run.select().candidates():
        checkpoint, copies = found.open()
        try:
            with reading(copies[0], SERIAL) as reader:
                reader.verify()
        except CheckpointNotFoundError:
            continue
        return checkpoint
    return None


def failed_cleanly(actor):
    return actor.error is None or isinstance(actor.error, CheckpointError)


@pytest.mark.parametrize("saves_first", [True, False])
def test_a_writer_held_while_gc_and_another_writer_run_commits_whole_or_raises(fresh, saves_first):
    outcomes = set()
    for backend, writer in held_at_each(fresh, 1, lambda run: save(run, 1)):
        run = open_run(backend)
        if not saves_first:
            run.gc(0)
        other = save(run, 2)
        run.gc(0)
        whole_checkpoints(backend)
        writer.finish()
        after = whole_checkpoints(backend)
        assert other in after
        assert writer.result in after if writer.error is None else failed_cleanly(writer)
        outcomes.add(writer.error is None)
        run.gc(0)
        assert whole_checkpoints(backend) == after
        assert leftovers(backend) == []
    assert outcomes == {True, False}


def test_a_live_writer_is_left_alone_by_gc_and_by_another_writers_prune(fresh):
    for backend, writer in held_at_each(fresh, 1, lambda run: save(run, 1)):
        run = open_run(backend)
        assert run.gc() == []
        other = save(run, 2, keep_last(2))
        assert writer.finish().error is None
        assert {writer.result, other} <= set(whole_checkpoints(backend))


def test_no_crossing_of_a_writer_and_gc_shows_a_partial_checkpoint_or_loses_one(fresh):
    def write(run):
        return save(run, 1)

    def sweep(run):
        # With a higher name there, the collector leaves no marker behind.
        run.backend.inner.write(f"checkpoint.{top_of(run) + 1}.tmp/remove", b"")
        return run.gc(0)

    def top_of(run):
        return open_run(run.backend.inner).catalog.names().top

    for backend, writer, collector in crossings(fresh, 1, write, sweep):
        writer.finish()
        whole_checkpoints(backend)
        collector.finish()
        after = whole_checkpoints(backend)
        assert failed_cleanly(writer)
        assert collector.error is None
        assert writer.error is not None or writer.result in after
        open_run(backend).gc(0)
        assert leftovers(backend) == []


def test_a_manifest_published_after_its_files_were_collected_is_no_checkpoint(request):
    backend = backend_maker("object", request)()
    first = save(open_run(backend))
    runs = []
    writer = Actor(backend, lambda run: runs.append(run) or save(run, 1))
    # Until its checks have passed, and it is about to publish.
    while runs[0].backend.calls[-1] != ("create", "checkpoint.1/manifest.json"):
        assert not writer.step().is_done
    open_run(backend).gc(0)
    writer.step()  # It publishes, and dies before it can confirm.
    assert [entry.name for entry in backend.list("checkpoint.1")] == ["manifest.json"]
    assert whole_checkpoints(backend) == [first]
    assert open_run(backend).prune(LAST) == []
    assert backend.list("checkpoint.1") == ()
    writer.finish()


def test_a_claim_held_while_its_number_is_saved_and_deleted_takes_another(fresh):
    for backend, writer in held_at_each(fresh, 1, lambda run: save(run, 1)):
        run = open_run(backend)
        others = [save(run, step) for step in (2, 3)]
        for checkpoint in others:
            run.delete(checkpoint)
        run.gc()
        assert writer.finish().error is None
        assert writer.result.number not in {0, *(c.number for c in others)}


def test_a_claim_held_while_the_same_number_is_deleted_takes_another(fresh):
    for backend, writer in held_at_each(fresh, 0, lambda run: save(run, 1)):
        run = open_run(backend)
        run.delete(other := save(run, 2))
        assert writer.finish().error is None
        assert writer.result.number != other.number


def test_a_delete_of_the_newest_held_while_gc_runs_keeps_its_number_taken(fresh):
    for backend, deleter in held_at_each(fresh, 1, lambda run: run.delete(0)):
        open_run(backend).gc(0)
        assert deleter.finish().error is None
        assert save(open_run(backend)).number == 1


@pytest.mark.parametrize("pin_first", [True, False])
def test_a_pin_that_races_a_prune_holds_or_raises(fresh, pin_first):
    scripts = [lambda run: run.pin(0), lambda run: run.prune(LAST)]
    outcomes = set()
    for backend, *actors in crossings(fresh, 2, *scripts[:: 1 if pin_first else -1]):
        for actor in actors:
            actor.finish()
        pinner, pruner = actors[:: 1 if pin_first else -1]
        left = {checkpoint.number: checkpoint for checkpoint in whole_checkpoints(backend)}
        assert pruner.error is None
        if pinner.error is None:
            assert left[0].pinned
        else:
            assert isinstance(pinner.error, CheckpointNotFoundError | StorageError)
        assert (0 in left) == (pruner.result == [])
        assert leftovers(backend) == []
        outcomes.add(pinner.error is None)
    assert outcomes == {True, False}


def test_a_pin_holds_or_raises_among_two_prunes(fresh):
    for seed in range(75):
        backend = fresh(2)
        pruners = [Actor(backend, lambda run: run.prune(LAST)).step(seed % 15) for _ in range(2)]
        pinner = Actor(backend, lambda run: run.pin(0))
        interleave([*pruners, pinner], seed)
        assert [pruner.error for pruner in pruners] == [None, None], seed
        assert failed_cleanly(pinner), seed
        assert pinner.error is not None or whole_checkpoints(backend)[0].number == 0, seed


def test_a_reader_held_while_a_writer_replaces_the_only_checkpoint_gets_one(fresh):
    def write(run):
        return save(run, 1, LAST)

    for _, writer, reader in crossings(fresh, 1, write, read_newest):
        writer.finish()
        assert reader.finish().error is None
        assert reader.result is not None


def test_writers_with_keep_one_a_collector_and_a_reader_never_lose_the_run(fresh):
    for seed in range(20):
        backend, acknowledged = fresh(1), []

        def write(run, acknowledged=acknowledged):
            for step in range(3):
                try:
                    acknowledged.append(save(run, step, LAST).number)
                except StorageError:
                    continue

        actors = [
            Actor(backend, write),
            Actor(backend, write),
            Actor(backend, lambda run: [run.gc(0) for _ in range(3)]),
            Actor(backend, lambda run: [read_newest(run).number for _ in range(8)]),
        ]
        interleave(actors, seed)
        assert [actor.error for actor in actors] == [None] * 4, seed
        assert len(set(acknowledged)) == len(acknowledged), seed
        assert whole_checkpoints(backend)[-1].number >= max(acknowledged, default=0), seed
        open_run(backend).gc(0)
        assert leftovers(backend) == [], seed


def race(store, script, count):
    results, barrier = [], threading.Barrier(count)

    def play(index):
        run = open_run(store.open())
        barrier.wait()
        results.append(script(run, index))
        run.close()

    threads = [threading.Thread(target=play, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == count
    return results


def assert_writers_stay_apart(store):
    saved = race(store, lambda run, index: [save(run, 10 * index + i) for i in range(2)], 8)
    saved = sorted(itertools.chain(*saved), key=lambda checkpoint: checkpoint.number)
    backend = store.open()
    assert len({checkpoint.number for checkpoint in saved}) == 16
    assert whole_checkpoints(backend) == saved
    for checkpoint in saved:
        data = backend.read(f"checkpoint.{checkpoint.number}/{SHARD}", 0, 99)
        assert data == b"weights %d" % checkpoint.step
    assert leftovers(backend) == []
    backend.close()


@pytest.mark.parametrize("kind", ["disk", "memory", "s3", "azure", "outside"])
def test_eight_racing_writers_get_distinct_numbers_and_mix_nothing(kind, request):
    assert_writers_stay_apart(request.getfixturevalue(f"{kind}_store"))


def test_eight_racing_writers_stay_apart_on_gcs_once_its_precondition_is_enforced(gcs_store):
    with gcs_store.behind_proxy() as (store, _):
        assert_writers_stay_apart(store)


@pytest.mark.parametrize("kind", ["disk", "memory", "s3"])
def test_a_reader_following_a_writer_with_keep_one_always_finds_a_checkpoint(kind, request):
    store = request.getfixturevalue(f"{kind}_store")
    save(open_run(store.open()))
    done = threading.Event()

    def script(run, index):
        if index == 0:
            try:
                return [save(run, step, LAST).number for step in range(25)]
            finally:
                done.set()
        seen = []
        while not done.is_set() or not seen:
            seen += [read_newest(run).number, run.latest().number, run.list()[-1].number]
        return seen

    race(store, script, 2)
    assert numbers(open_run(store.open())) == [25]
