import itertools
import random
import shutil
import signal
import subprocess
import sys

import pytest

from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.storage.replication import copy
from ckptmgr.storage.replication.copy import copy_checkpoints
from tests.support.fake import build_checkpoint
from tests.support.runs import (
    SHARD,
    contents_of,
    fake,
    files_of,
    flip_bit,
    leave_unfinished,
    leftovers,
    numbers,
    open_run,
    replicated_of,
    save,
    whole_checkpoints,
    written,
)

KILLED_AT_THE_SECOND_PUBLISH = """
import os, signal, sys
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.replication.copy import copy_checkpoints

publish = Claim.publish
def die_at_one(claim, *args, **kwargs):
    if claim.number == 1:
        os.kill(os.getpid(), signal.SIGKILL if "torch" not in sys.modules else signal.SIGTERM)
    return publish(claim, *args, **kwargs)
Claim.publish = die_at_one
copy_checkpoints(*sys.argv[1:])
"""


@pytest.fixture
def source(disk_store):
    run = open_run(disk_store.open())
    for step in range(3):
        save(run, step)
    return run


@pytest.fixture
def target(memory_store):
    return open_run(memory_store.open())


def cp(source, target, **options):
    source = getattr(getattr(source, "backend", None), "url", source)
    return [c.number for c in copy_checkpoints(source, target.backend.url, **options)]


def test_a_run_copied_through_all_clouds_is_the_same_to_the_byte(
    source, disk_store, s3_store, gcs_store, azure_store
):
    files = {SHARD: random.Random(0).randbytes(300_000), "files/empty": b""}
    ranked = build_checkpoint(files, ranks=[{"files/0/a": b"a"}, {"files/1/é [b]": b"b"}])
    save(source, checkpoint=ranked)
    source.delete(0)
    source.pin(1)
    stores = [disk_store, s3_store, gcs_store, azure_store, disk_store.sibling()]
    for one, other in itertools.pairwise(stores):
        options = {"source_options": one.storage_options, "target_options": other.storage_options}
        copied = copy_checkpoints(one.url, other.url, **options)
        assert [(c.number, c.id, c.pinned) for c in copied] == [
            (c.number, c.id, c.pinned) for c in source.list()
        ]
    assert contents_of(stores[-1].open()) == contents_of(source.backend)


def test_a_plain_recursive_copy_is_the_same_run(source, disk_store, target):
    plain = disk_store.sibling()
    shutil.copytree(disk_store.url, plain.url)
    assert copy_checkpoints(disk_store.url, plain.url) == []
    assert [c.id for c in whole_checkpoints(plain.open())] == [c.id for c in source.list()]


def test_what_is_there_is_skipped_but_gets_its_pin(source, target):
    leave_unfinished(source)
    assert cp(source, target, number=1) == [1]
    source.pin(1)
    assert cp(source, target) == [0, 2]
    assert cp(source, target) == []
    assert [(c.number, c.pinned) for c in target.list()] == [(0, False), (1, True), (2, False)]


def test_a_copy_killed_halfway_shows_nothing_partial_and_finishes_when_run_again(
    source, disk_store
):
    target = open_run(disk_store.sibling().open())
    urls = [source.backend.url, target.backend.url]
    ended = subprocess.run([sys.executable, "-c", KILLED_AT_THE_SECOND_PUBLISH, *urls])
    assert ended.returncode == -signal.SIGKILL
    assert [c.number for c in whole_checkpoints(target.backend)] == [2]
    assert leftovers(target.backend)
    assert cp(source, target) == [0, 1]
    assert contents_of(target.backend) == contents_of(source.backend)


def test_a_folder_keeps_the_number_in_its_name_or_else_gets_the_next(source, target, tmp_path):
    shutil.copytree(source.list()[0].path, tmp_path / "best")
    assert cp(source.latest().path, target) == [2]
    assert cp(tmp_path / "best", target) == [3]
    assert cp(tmp_path / "best", target) == []
    assert [c.step for c in whole_checkpoints(target.backend)] == [2, 0]
    with pytest.raises(ConfigError, match="Leave the number out"):
        cp(tmp_path / "best", target, number=5)


def test_another_id_under_a_number_stops_the_copy_before_it_writes(source, target):
    save(target)
    before = contents_of(target.backend)
    with pytest.raises(StorageError, match="never overwritten"):
        cp(source, target)
    assert contents_of(target.backend) == before


def test_a_number_that_a_live_save_holds_is_not_taken(source, target):
    checkpoint = fake(9)
    with written(replicated_of(target), checkpoint) as (committer, commit):
        with pytest.raises(StorageError, match="Another save holds"):
            cp(source, target, number=0)
        assert committer.publish(commit, lambda _: checkpoint.manifest) == target.latest()


def test_a_folder_of_the_users_is_not_written_into(source, target):
    target.backend.write("checkpoint.2/notes.txt", b"mine")
    with pytest.raises(ConfigError, match="Move them away"):
        cp(source, target, number=2)
    assert files_of(target.backend) == ["checkpoint.2/notes.txt"]


@pytest.mark.parametrize("kind", ["disk", "memory"])
def test_a_deleted_checkpoint_can_be_copied_back(source, kind, request):
    target = open_run(request.getfixturevalue(f"{kind}_store").sibling().open())
    cp(source, target)
    target.delete(2)
    assert cp(source, target) == [2]
    assert contents_of(target.backend) == contents_of(source.backend)


@pytest.mark.parametrize("name", [SHARD, "manifest.json"])
def test_damage_is_not_copied_and_raises_after_the_rest(source, target, name):
    flip_bit(source.backend, f"checkpoint.1/{name}")
    with pytest.raises(CorruptCheckpointError, match=f"checkpoint.1/{name}"):
        cp(source, target)
    assert (numbers(target), leftovers(target.backend)) == ([0, 2], [])


def test_a_short_copy_that_is_there_is_reported_and_not_skipped(source, target):
    cp(source, target)
    target.backend.remove(f"checkpoint.1/{SHARD}")
    with pytest.raises(CorruptCheckpointError, match=target.backend.url):
        cp(source, target)


def test_a_live_run_that_prunes_all_that_was_listed_gives_its_new_checkpoint(
    source, target, monkeypatch
):
    def after_a_save(*args):
        monkeypatch.undo()
        source.prune(1, spare=[save(source).number])
        return copy.Copier.copy(*args)

    monkeypatch.setattr(copy.Copier, "copy", after_a_save)
    assert cp(source, target) == [3]


def test_nothing_to_copy_is_an_error(source, target, tmp_path):
    for origin, options in [(tmp_path, {}), (source, {"number": 7}), (source, {"prefix": "x"})]:
        with pytest.raises(CheckpointNotFoundError):
            cp(origin, target, **options)
    assert files_of(target.backend) == []


def test_a_record_of_another_run_is_not_taken_for_its_number(source, target, disk_store):
    foreign = save(open_run(disk_store.sibling().open()))
    for origin in (source, source.list()[0].path):
        with pytest.raises(CheckpointNotFoundError, match="another checkpoint"):
            cp(origin, target, number=foreign)
    assert files_of(target.backend) == []


@pytest.mark.parametrize(("incremental", "inodes"), [(True, 1), (False, 3)])
def test_a_shard_that_several_checkpoints_share_is_copied_once(disk_store, incremental, inodes):
    source, target = open_run(disk_store.open()), open_run(disk_store.sibling().open())
    for _ in range(3):
        save(source)
    cp(source, target, config={"incremental": incremental})
    assert len({p.stat().st_ino for p in target.backend.local_path.glob(f"*/{SHARD}")}) == inodes
    assert contents_of(target.backend) == contents_of(source.backend)


def test_nothing_is_taken_unread_from_what_the_target_held_before(disk_store, target):
    source = open_run(disk_store.open())
    save(source), cp(source, target), save(source)
    flip_bit(target.backend, f"checkpoint.0/{SHARD}")
    assert cp(source, target) == [1]
    assert contents_of(target.backend)[f"checkpoint.1/{SHARD}"] == b"weights 0"
