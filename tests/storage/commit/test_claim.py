import errno
import os
import threading
import time
from dataclasses import replace
from datetime import timedelta

import pytest

from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.storage.commit.claim import claim_visible
from tests.support.runs import (
    SERIAL,
    SHARD,
    Watched,
    backend_maker,
    fake,
    files_of,
    leave_unfinished,
    leftovers,
    numbers,
    open_run,
    save,
    whole_checkpoints,
)


@pytest.fixture(params=["disk", "object", "rename"])
def backend(request):
    return backend_maker(request.param, request)()


def is_publish(verb, path):
    return verb == "rename" or (verb == "create" and path.endswith("manifest.json"))


def upload(backend, claim, checkpoint):
    for name, data in checkpoint.files.items():
        backend.write(f"{claim.folder}/{name}", data)


def begun(run):
    checkpoint = fake()
    claim = run.claim(checkpoint.id)
    upload(run.backend, claim, checkpoint)
    return claim, checkpoint


def age(run, name, seconds):
    then = time.time() - seconds
    os.utime(run.backend.local_path / name, (then, then))


def test_a_commit_leaves_exactly_the_checkpoints_files(store):
    run = open_run(store.open())
    saved = save(run, 7, metrics={"loss": 0.5})
    names = ["files/notes/a.txt", "index.json", "manifest.json", SHARD]
    assert files_of(run.backend) == [f"checkpoint.0/{name}" for name in names]
    assert [entry.name for entry in run.backend.list("")] == ["checkpoint.0"]
    assert (saved.number, saved.step, saved.metrics) == (0, 7, {"loss": 0.5})
    assert whole_checkpoints(run.backend) == [saved]
    run.close()


def test_no_number_is_used_twice_after_deletes_failures_and_gc(store):
    run = open_run(store.open())
    assert [save(run).number for _ in range(2)] == [0, 1]
    run.delete(1)
    run.delete(0)
    run.gc(0)
    assert (run.latest(), run.survey()) == (None, [])
    begun(run)[0].abandon()
    assert leave_unfinished(run) == 3
    run.gc(0)
    assert leftovers(run.backend) == []
    assert save(open_run(run.backend)).number == 4
    assert [entry.name for entry in run.backend.list("")] == ["checkpoint.4"]
    run.close()


@pytest.mark.parametrize("size", [-1, 1, None])
def test_a_short_long_or_missing_file_is_caught_before_the_publish(backend, size):
    claim, checkpoint = begun(open_run(backend))
    path, data = f"{claim.folder}/{SHARD}", checkpoint.files[SHARD]
    backend.remove(path) if size is None else backend.write(path, bytes(len(data) + size))
    with pytest.raises(StorageError, match=f"Nothing was published.*{SHARD}"):
        claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    claim.abandon()
    assert (open_run(backend).survey(), leftovers(backend)) == ([], [])


def test_a_claim_or_a_publish_whose_answer_was_lost_counts(backend):
    def lose_answer(verb, path):
        if verb in ("create", "rename"):
            raise FileExistsError(path) if verb == "create" else FileNotFoundError(path)

    run = open_run(Watched(backend, after=lose_answer))
    saved = [save(run, step) for step in range(2)]
    assert [checkpoint.number for checkpoint in saved] == [0, 1]
    assert run.prune(1) == saved[:1]
    assert (whole_checkpoints(backend), leftovers(backend)) == (saved[1:], [])


@pytest.mark.parametrize("landed", [True, False])
def test_a_publish_of_unknown_outcome_says_so_and_cleans_up_nothing(backend, landed):
    down = []

    def fail(verb, path):
        if down or is_publish(verb, path):
            down.append(verb)
            raise StorageError("no answer")

    watched = Watched(backend, before=None if landed else fail, after=fail if landed else None)
    claim, checkpoint = begun(open_run(watched))
    with pytest.raises(StorageError, match="unknown whether"):
        claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    watched.before = watched.after = None
    files = files_of(backend)
    claim.abandon()
    assert files_of(backend) == files
    assert len(whole_checkpoints(backend)) == landed


def test_a_rename_that_failed_to_sync_is_not_acknowledged(disk_store):
    def fail(verb, path):
        if verb == "rename":
            raise StorageError(errno.EIO, "Cannot sync")

    with pytest.raises(StorageError, match="Cannot sync"):
        save(open_run(Watched(disk_store.open(), after=fail)))


def test_a_rename_that_the_store_only_pretended_is_noticed(request, monkeypatch):
    backend = backend_maker("rename", request)()
    monkeypatch.setattr(backend, "rename", lambda source, target: None)
    with pytest.raises(StorageError, match="Nothing was published"):
        save(open_run(backend))


def test_a_manifest_of_another_id_is_never_replaced(backend):
    claim, checkpoint = begun(open_run(backend))
    other = fake().put(backend, "checkpoint.0")
    with pytest.raises(StorageError, match="something else stands there"):
        claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    claim.abandon()
    assert [c.id for c in whole_checkpoints(backend)] == [other.manifest.id]


def test_a_failed_release_warns_and_the_save_stands(backend, caplog):
    def fail(verb, path):
        if verb == "remove":
            raise StorageError("denied")

    saved = save(open_run(Watched(backend, before=fail)))
    assert "its claim stays" in caplog.text
    assert open_run(backend).gc(0) == [backend.url_of("checkpoint.0.tmp")]
    assert (whole_checkpoints(backend), leftovers(backend)) == ([saved], [])


def test_a_full_disk_is_freed_though_no_marker_fits(disk_store):
    watched = Watched(disk_store.open())
    claim, _ = begun(open_run(watched))

    def full(verb, path):
        if verb in ("create", "write"):
            raise StorageError(errno.ENOSPC, "No space left on device")

    watched.before = full
    claim.abandon()
    assert files_of(watched) == ["checkpoint.0.tmp/claim.json"]


def test_a_claim_is_visible_only_in_its_own_folder_and_under_its_id(backend, memory_store):
    claim, _ = begun(open_run(backend))
    assert claim_visible(backend, "checkpoint", 0, claim.id)
    assert not claim_visible(backend, "checkpoint", 0, "another")
    assert not claim_visible(memory_store.open(), "checkpoint", 0, claim.id)
    claim.abandon()


def test_a_refreshed_claim_outlives_the_timeout_and_an_unrefreshed_one_does_not(disk_store):
    refreshed = threading.Event()
    watched = Watched(disk_store.open(), after=lambda _, p: p.endswith("alive") and refreshed.set())
    collector = open_run(disk_store.open())
    dead = leave_unfinished(collector)
    claim, checkpoint = begun(open_run(watched, replace(SERIAL, claim_timeout=0.1)))
    assert refreshed.wait(30)
    for number in (dead, claim.number):
        age(collector, f"checkpoint.{number}.tmp/claim.json", 901)
    assert collector.gc() == [watched.url_of(f"checkpoint.{dead}.tmp")]
    claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    assert [entry.name for entry in watched.list("")] == ["checkpoint.1"]


def test_a_refresh_does_not_revive_a_collected_claim(memory_store):
    refreshed = threading.Event()
    watched = Watched(memory_store.open())
    claim, checkpoint = begun(open_run(watched, replace(SERIAL, claim_timeout=0.05)))
    other = open_run(memory_store.open())
    save(other)
    other.gc(0)
    upload(watched, claim, checkpoint)
    watched.after = lambda verb, path: verb == "write" and refreshed.set()
    assert refreshed.wait(30)
    with pytest.raises(StorageError, match="lost its claim"):
        claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
    claim.abandon()
    assert (numbers(other), leftovers(watched)) == ([1], [])


@pytest.mark.parametrize("skew", [-86400, 86400])
def test_staleness_goes_by_the_stores_clock(disk_store, monkeypatch, skew):
    run = open_run(disk_store.open())
    old, young = leave_unfinished(run), leave_unfinished(run)
    age(run, f"checkpoint.{old}.tmp/claim.json", 910)
    age(run, f"checkpoint.{young}.tmp/claim.json", 800)
    real = time.time
    monkeypatch.setattr(time, "time", lambda: real() + skew)
    assert open_run(run.backend).gc() == [run.backend.url_of(f"checkpoint.{old}.tmp")]
    assert run.gc(timedelta(minutes=10)) == [run.backend.url_of(f"checkpoint.{young}.tmp")]
    assert leftovers(run.backend) == []


def test_the_next_save_collects_a_stale_one(disk_store):
    run = open_run(disk_store.open())
    age(run, f"checkpoint.{leave_unfinished(run)}.tmp/claim.json", 910)
    save(open_run(run.backend))
    assert [entry.name for entry in run.backend.list("")] == ["checkpoint.1"]


def test_gc_spares_a_save_of_its_own_manager(backend):
    run = open_run(backend)
    claim, checkpoint = begun(run)
    assert run.gc(0) == []
    assert claim.publish(checkpoint.manifest_bytes, checkpoint.sizes).number == 0


def test_a_dry_gc_names_the_same_and_writes_nothing(backend):
    leave_unfinished(open_run(backend))
    watched = Watched(backend)
    named = open_run(watched).gc(1e-9, dry_run=True)
    assert {verb for verb, _ in watched.calls} == {"list"}
    assert named == open_run(backend).gc(0) == [backend.url_of("checkpoint.0.tmp")]


@pytest.mark.parametrize("older_than", [-1, timedelta(seconds=-1), "1h", True, float("nan")])
def test_gc_refuses_a_senseless_age(disk_store, older_than):
    with pytest.raises(ConfigError, match="older_than"):
        open_run(disk_store.open()).gc(older_than)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_leaves_its_parents_claim_alone(disk_store):
    run = open_run(disk_store.open())
    claim, checkpoint = begun(run)
    if (child := os.fork()) == 0:
        try:
            claim.abandon()
            claim.publish(checkpoint.manifest_bytes, checkpoint.sizes)
        finally:
            os._exit(0)
    os.waitpid(child, 0)
    assert run.latest() is None
    assert claim.publish(checkpoint.manifest_bytes, checkpoint.sizes) == run.latest()
