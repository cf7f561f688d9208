"""A process is killed before each single storage operation in turn."""

import itertools
from contextlib import suppress
from dataclasses import replace

import pytest

from ckptmgr.retention import keep_last
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.replication.copy import Copier, complete, is_there
from tests.support.runs import (
    PLAIN,
    SERIAL,
    Killed,
    Watched,
    backend_maker,
    contents_of,
    dying_at,
    fake,
    leave_unfinished,
    leftovers,
    numbers,
    open_run,
    save,
    whole_checkpoints,
)

KINDS = ["disk", "object", "rename"]


@pytest.fixture(params=KINDS)
def fresh(request):
    return backend_maker(request.param, request)


def crashes(fresh, prepare, act):
    """For each operation of `act`: a backend on which it died there, and what `prepare` gave."""
    for count in itertools.count():
        backend, hook = fresh(), dying_at(count)
        prepared = prepare(open_run(backend))
        with suppress(Killed):
            act(open_run(Watched(backend, before=hook)))
        if not hook.fired:
            assert count >= 4
            return
        yield backend, prepared


def put(run, count):
    return [fake(n).put(run.backend, f"checkpoint.{n}").manifest.id for n in range(count)]


def recover(backend):
    """The next save works under a new number, and gc leaves only whole checkpoints."""
    run = open_run(backend)
    top = run.catalog.names().top
    before = whole_checkpoints(backend)
    saved = save(run, 99)
    assert saved.number > top
    run.gc(0)
    assert whole_checkpoints(backend) == [*before, saved]
    assert leftovers(backend) == []
    assert run.gc(0) == []


@pytest.mark.parametrize("kind", [*KINDS, "s3", "sftp"])
def test_a_killed_save_leaves_the_last_acknowledged_checkpoint_or_a_newer_whole_one(kind, request):
    def act(run):
        save(run, 1, keep_last(1) if kind in KINDS else None)

    steps = []
    for backend, ids in crashes(backend_maker(kind, request), lambda run: put(run, 1), act):
        latest = open_run(backend).latest()
        assert [latest.id] == ids or latest.step == 1
        steps.append(latest.step)
        recover(backend)
    # Once the new checkpoint is there, no later kill brings the old one back.
    assert (set(steps), steps) == ({0, 1}, sorted(steps))


def test_a_killed_save_that_links_files_leaves_their_first_checkpoint_whole(request):
    context = replace(PLAIN, config=replace(PLAIN.config, incremental=True))

    def act(run):
        save(run, 0, keep_last(1), context=context)
        assert "copy" in dict(run.backend.calls)

    for backend, _ in crashes(backend_maker("disk", request), lambda run: put(run, 1), act):
        assert whole_checkpoints(backend)
        recover(backend)
    context.close()


def test_a_killed_prune_spares_the_newest_and_the_pinned_and_is_finished_later(fresh):
    def prepare(run):
        put(run, 4)
        run.pin(1)

    for backend, _ in crashes(fresh, prepare, lambda run: run.prune(keep_last(1))):
        assert {1, 3} <= {c.number for c in whole_checkpoints(backend)}
        open_run(backend).prune(keep_last(1))
        assert numbers(open_run(backend)) == [1, 3]
        assert leftovers(backend) == []


def test_a_killed_delete_of_the_newest_never_frees_its_number(fresh):
    for backend, _ in crashes(fresh, lambda run: put(run, 2), lambda run: run.delete(1)):
        assert open_run(backend).latest().number in (0, 1)
        open_run(backend).gc(0)
        assert open_run(backend).catalog.names().top == 1
        recover(backend)


def test_a_killed_pin_leaves_the_checkpoint_whole_and_can_be_repeated(fresh):
    for backend, _ in crashes(fresh, lambda run: put(run, 2), lambda run: run.pin(0)):
        run = open_run(backend)
        run.pin(0)
        assert run.prune(keep_last(1)) == []
        recover(backend)


@pytest.mark.parametrize("older_than", [0, 1e-9])
def test_a_killed_gc_harms_no_checkpoint_and_is_finished_later(fresh, older_than):
    def prepare(run):
        ids = put(run, 1)
        run.backend.write("checkpoint.0.tmp/claim.json", b"{}")
        leave_unfinished(run)
        # Asking for the clock adds operations only before the first, so one save will do.
        return ids if older_than else (leave_unfinished(run) and ids)

    for backend, ids in crashes(fresh, prepare, lambda run: run.gc(older_than)):
        assert [open_run(backend).latest().id] == ids
        assert open_run(backend).catalog.names().top == (1 if older_than else 2)
        recover(backend)


def test_a_killed_copy_shows_nothing_partial_and_finishes_at_once_when_run_again(
    fresh, memory_store
):
    source = open_run(memory_store.open())
    fake(5).put(source.backend, "checkpoint.5")
    source.pin(5)
    slot, transfer = source.catalog.look(5), Transfer(SERIAL)

    def copy(run):
        there = run.catalog.look(5)
        if is_there(slot, there):
            complete(slot, there, run)
        else:
            Copier(run, transfer).copy(slot, 5, Progress())

    for backend, _ in crashes(fresh, lambda run: None, copy):
        assert all(checkpoint.pinned for checkpoint in whole_checkpoints(backend))
        copy(open_run(backend))
        assert contents_of(backend) == contents_of(source.backend)
    transfer.close()
