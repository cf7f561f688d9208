"""Each safeguard of the commit and the prune by itself, where the race sweeps have a second one."""

from dataclasses import replace

import pytest

from ckptmgr.errors import CheckpointNotFoundError, StorageError
from ckptmgr.retention import keep_last, keep_numbers
from tests.support.runs import (
    Watched,
    fake,
    flip_bit,
    leave_unfinished,
    numbers,
    open_run,
    save,
    whole_checkpoints,
)

TMP = "checkpoint.0.tmp"
CLAIM, REMOVE, MANIFEST = f"{TMP}/claim.json", f"{TMP}/remove", "checkpoint.0/manifest.json"


@pytest.fixture
def backend(memory_store):
    return memory_store.open()


def meddled(backend, call, action):
    """A run in which `action` happens once, just before the operation `call`."""
    pending = [action]
    return open_run(Watched(backend, before=lambda *c: c == call and pending and pending.pop()()))


LOSSES = {
    "marked": lambda backend: backend.write(REMOVE, b""),
    "removed": lambda backend: backend.remove(CLAIM),
    "replaced": lambda backend: backend.write(CLAIM, b'{"id": "another"}'),
}


@pytest.mark.parametrize("loss", ["marked", "removed"])
def test_a_claim_lost_during_the_writes_publishes_nothing(backend, loss):
    run = meddled(backend, ("write", "checkpoint.0/index.json"), lambda: LOSSES[loss](backend))
    with pytest.raises(StorageError, match="lost its claim"):
        save(run)
    assert ("create", MANIFEST) not in run.backend.calls


@pytest.mark.parametrize("loss", LOSSES)
def test_a_claim_lost_at_the_publish_raises_and_leaves_the_whole_checkpoint(backend, loss):
    with pytest.raises(StorageError, match="lost its claim"):
        save(meddled(backend, ("create", MANIFEST), lambda: LOSSES[loss](backend)))
    assert len(whole_checkpoints(backend)) == 1


@pytest.mark.parametrize(
    ("name", "number"), [("checkpoint.5/x", 6), ("checkpoint.0/x", 1), (REMOVE, 1), (CLAIM, 1)]
)
def test_a_name_that_appears_before_the_claim_moves_it_to_a_higher_number(backend, name, number):
    assert (
        save(meddled(backend, ("create", CLAIM), lambda: backend.write(name, b""))).number == number
    )


def test_a_pin_that_lands_before_the_removers_marker_wins(backend):
    saved = [save(open_run(backend), step) for step in range(2)]
    run = meddled(backend, ("create", REMOVE), lambda: open_run(backend).pin(saved[0]))
    assert (run.prune(1), numbers(run)) == ([], [0, 1])


def test_a_pin_of_a_checkpoint_that_lost_its_manifest_meanwhile_raises(backend):
    save(open_run(backend))
    run = meddled(backend, ("write", "checkpoint.0/pinned"), lambda: backend.remove(MANIFEST))
    with pytest.raises(CheckpointNotFoundError, match="while it was being pinned"):
        run.pin(0)


def test_a_manifest_that_lands_before_the_collectors_marker_wins(backend):
    leave_unfinished(open_run(backend))
    run = meddled(backend, ("create", REMOVE), lambda: fake().put(backend, "checkpoint.0"))
    assert (run.gc(0), len(whole_checkpoints(backend))) == ([], 1)


def test_a_delete_takes_the_manifest_first(backend):
    run = open_run(Watched(backend))
    saved = save(run)
    run.backend.calls.clear()
    run.delete(saved)
    assert next(path for verb, path in run.backend.calls if verb == "remove") == MANIFEST


def test_no_claim_is_stale_in_a_store_that_lists_no_times(backend, monkeypatch):
    leave_unfinished(run := open_run(backend))
    listing = backend.list

    def timeless(folder, **options):
        return [replace(entry, modified=None) for entry in listing(folder, **options)]

    monkeypatch.setattr(backend, "list", timeless)
    assert run.gc(1e-9) == []


def test_gc_leaves_a_live_removers_marker_beside_a_manifest(backend):
    save(run := open_run(backend))
    backend.write(REMOVE, b"")
    assert (run.gc(), run.catalog.markers(0)) == ([], {"remove"})


def test_a_prune_leaves_a_checkpoint_whose_writer_has_yet_to_confirm(backend):
    run = open_run(backend)
    save(run), save(run)
    backend.write(CLAIM, b"{}")
    assert run.prune(1) == []


def test_a_prune_leaves_the_spared_numbers(backend):
    run = open_run(backend)
    saved = [save(run) for _ in range(3)]
    assert run.prune(1, spare={0}) == [saved[1]]


def test_a_checkpoint_under_removal_does_not_count_towards_the_rule(backend):
    run = open_run(backend)
    save(run), save(run)
    backend.write("checkpoint.1.tmp/remove", b"")
    run.prune(keep_last(1))
    assert 0 in numbers(run)


def test_the_newest_intact_checkpoint_stays_under_a_rule_that_keeps_none(backend):
    run = open_run(backend)
    save(run), save(run)
    flip_bit(backend, "checkpoint.1/manifest.json")
    assert run.prune(keep_numbers()) == []
