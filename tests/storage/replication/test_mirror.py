import shutil
import threading
import time
from dataclasses import replace

import pytest

from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.retention import keep_best
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.catalog import fan_out
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.replication import mirror
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from tests.support.runs import (
    SERIAL,
    SHARD,
    Watched,
    contents_of,
    fake,
    files_of,
    flip_bit,
    leftovers,
    numbers,
    open_run,
    save,
    save_to,
    whole_checkpoints,
)


class Remote:
    """A mirror that a test can take down, or hold at some operations."""

    def __init__(self, store):
        self.url, self.backend = store.url, store.open()
        self.run = open_run(self.backend)
        self.is_down = False
        self.holds = lambda verb, path: False
        self.reached, self.released = threading.Event(), threading.Event()
        self.published = []

    def before(self, verb, path):
        if self.holds(verb, path):
            self.reached.set()
            assert self.released.wait(120)
        if self.is_down:
            raise StorageError(f"{self.url} is unreachable")
        if verb == "create" and path.endswith("manifest.json"):
            self.published.append(int(path.split("/")[0].split(".")[1]))

    def hold_uploads(self):
        self.holds = lambda verb, path: path.endswith(SHARD)


@pytest.fixture
def one(memory_store):
    return Remote(memory_store)


@pytest.fixture
def two(memory_store):
    return Remote(memory_store.sibling())


@pytest.fixture
def manage(disk_store, one, two, monkeypatch):
    """Opens the run on the disk, with the given mirrors."""
    # A loaded machine must not pass for a slow mirror.
    monkeypatch.setattr("ckptmgr.storage.replication.replicated_run._FIRST_LISTING", 60)
    remotes, opened = {one.url: one, two.url: two}, []

    def watching(path, **options):
        backend = open_backend(path, **options)
        return Watched(backend, before=remotes[path].before) if path in remotes else backend

    def open_replicated(*mirrors, keep=None, config=SERIAL):
        urls = [remote.url for remote in mirrors]
        opened.append(ReplicatedRun(disk_store.url, keep=keep, mirrors=urls, config=config))
        return opened[-1]

    monkeypatch.setattr("ckptmgr.storage.replication.replicated_run.open_backend", watching)
    yield open_replicated
    for remote in remotes.values():
        remote.released.set()
    for replicated in opened:
        replicated.close()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def mirrored(replicated, count):
    saved = []
    for step in range(count):
        saved.append(save_to(replicated, step))
        replicated.wait()
    return saved


def wipe(replicated):
    replicated.close()
    shutil.rmtree(replicated.primary.backend.url)


@pytest.mark.parametrize("kind", ["disk", "memory", "s3", "gcs", "azure", "sftp"])
def test_every_kind_of_store_can_be_a_mirror(kind, disk_store, request):
    store = request.getfixturevalue(f"{kind}_store")
    mirrors = [(store.url, store.storage_options)]
    replicated = ReplicatedRun(disk_store.sibling().url, keep=2, mirrors=mirrors, config=SERIAL)
    mirrored(replicated, 3)
    replicated.close()
    assert contents_of(replicated.runs[1].backend) == contents_of(replicated.primary.backend)
    assert numbers(replicated.runs[1]) == [1, 2]


def test_opening_and_reading_copy_nothing(manage, one):
    saved = save_to(manage())
    replicated = manage(one)
    assert (replicated.latest(), replicated.list()) == (saved, [saved])
    assert files_of(one.backend) == []


def test_a_slow_mirror_holds_no_save_and_skips_ahead_and_then_catches_up(manage, one, caplog):
    one.hold_uploads()
    replicated = manage(one)
    save_to(replicated)
    assert one.reached.wait(60)
    for step in range(1, 4):
        save_to(replicated, step)
    assert "falling behind" in caplog.text
    assert whole_checkpoints(one.backend) == []
    one.released.set()
    replicated.wait()
    assert one.published == [0, 3, 2, 1]
    assert contents_of(one.backend) == contents_of(replicated.primary.backend)


def test_a_copy_in_flight_is_pruned_only_once_it_has_landed(manage, one, two):
    one.hold_uploads()
    replicated = manage(one, two, keep=1)
    save_to(replicated)
    assert one.reached.wait(60)
    save_to(replicated), save_to(replicated)
    assert {0, 2} <= set(numbers(replicated.primary))
    one.released.set()
    replicated.wait()
    assert one.published[0] == 0
    assert [numbers(run) for run in replicated.runs] == [[2], [2], [2]]


def test_a_mirror_that_is_down_fails_no_save_but_wait_says_so(manage, one, two, caplog):
    one.is_down = True
    replicated = manage(one, two)
    saved = save_to(replicated)
    with pytest.raises(StorageError, match=f"{one.url} lacks checkpoint 0.*unreachable"):
        replicated.wait()
    assert "will catch up later" in caplog.text
    assert [c.id for c in whole_checkpoints(two.backend)] == [saved.id]
    one.is_down = False
    replicated.wait()
    assert numbers(one.run) == [0]


def test_it_catches_up_by_itself_when_it_is_back(manage, one, monkeypatch, caplog):
    monkeypatch.setattr(mirror, "_FIRST_PAUSE", 0.01)
    one.is_down = True
    save_to(manage(one))
    eventually(lambda: "will catch up later" in caplog.text)
    one.is_down = False
    eventually(lambda: numbers(one.run) == [0])


def test_an_outage_after_the_newest_was_copied_is_no_error(manage, one):
    replicated = manage(one)
    mirrored(replicated, 1)
    one.is_down = True
    replicated.wait()
    assert numbers(one.run) == [0]


def test_wait_gives_up_on_a_mirror_that_never_answers(manage, one):
    one.hold_uploads()
    replicated = manage(one, config=replace(SERIAL, retry_deadline=0.1, request_timeout=0.1))
    save_to(replicated)
    with pytest.raises(StorageError, match="gives no answer"):
        replicated.wait()


def test_it_catches_up_after_a_restart_and_takes_over_the_killed_copy(manage, one):
    alone = manage()
    saved = [save_to(alone, step) for step in range(3)]
    alone.pin(0)
    killed = one.run.claim(saved[2].id, number=2)
    one.backend.write(f"{killed.folder}/{SHARD}", b"half")
    killed.leave()
    manage(one).wait()
    assert contents_of(one.backend) == contents_of(alone.primary.backend)


def test_wait_copies_by_itself_where_no_thread_can_start(manage, one, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    replicated = manage(one)
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        save_to(replicated)
        replicated.wait()
    assert numbers(one.run) == [0]


@pytest.mark.parametrize("resumes", [True, False])
def test_a_new_node_finds_the_run_with_one_mirror_down_and_numbers_on(manage, one, two, resumes):
    saved = mirrored(old := manage(one, two, keep=2), 3)
    wipe(old)
    one.is_down = True
    replicated = manage(one, two, keep=2)
    if resumes:
        assert replicated.latest() == replace(saved[2], path=f"{two.url}/checkpoint.2")
        assert [c.id for c in replicated.list()] == [saved[1].id, saved[2].id]
    assert save_to(replicated).number == 3
    one.is_down = False
    replicated.wait()
    assert [numbers(run) for run in replicated.runs] == [[3], [2, 3], [2, 3]]


def test_the_newest_among_all_places_wins(manage, one):
    replicated = manage(one)
    mirrored(replicated, 1)
    newer = save(one.run)
    assert [found.best.number for found in replicated.select().candidates()] == [1, 0]
    assert replicated.latest() == replicated.select().find(1).open()[0] == newer


def test_a_place_that_cannot_be_listed_raises_if_the_others_are_empty(manage, one, two):
    one.is_down = True
    replicated = manage(one, two)
    for call in (
        replicated.latest,
        replicated.list,
        lambda: list(replicated.select(0).candidates()),
    ):
        with pytest.raises(StorageError, match="unreachable"):
            call()


def test_a_mirror_that_hangs_holds_a_resume_only_briefly(manage, one, monkeypatch, caplog):
    monkeypatch.setattr(fan_out, "PATIENCE", 0.05)
    saved = save_to(manage())
    one.holds = lambda verb, path: True
    assert manage(one).latest() == saved
    assert "gave no answer" in caplog.text


def test_a_failure_to_read_the_only_copy_of_the_newest_does_not_step_back(manage, one):
    replicated = manage(one)
    mirrored(replicated, 1)
    save(one.run)

    def fail_within(verb, path):
        one.is_down = path.startswith("checkpoint.1")

    one.holds = fail_within
    with pytest.raises(StorageError, match="Checkpoint 1 cannot be read"):
        replicated.latest()


@pytest.mark.parametrize("name", [SHARD, "index.json", "manifest.json"])
@pytest.mark.parametrize("spoil", [flip_bit, lambda backend, path: backend.remove(path)])
def test_a_damaged_or_missing_file_comes_from_another_copy(manage, one, name, spoil, tmp_path):
    replicated = manage(one)
    saved = mirrored(replicated, 2)[1]
    spoil(replicated.primary.backend, f"checkpoint.1/{name}")
    if name == SHARD:
        flip_bit(one.backend, "checkpoint.1/files/notes/a.txt")
    checkpoint, copies = next(replicated.select().candidates()).open()
    transfer = Transfer(SERIAL)
    reader = transfer.reader(copies, Progress())
    reader.fetch(reader.index().shared.files, "", tmp_path)
    transfer.close()
    assert checkpoint.id == saved.id
    assert (tmp_path / SHARD).read_bytes() == b"weights 1"
    assert (tmp_path / "files/notes/a.txt").read_bytes() == b"notes 1"
    with pytest.raises(CorruptCheckpointError):
        replicated.verify(1, Progress())


def test_verify_reads_the_mirrors_copy_too(manage, one):
    replicated = manage(one)
    mirrored(replicated, 1)
    flip_bit(one.backend, f"checkpoint.0/{SHARD}")
    with pytest.raises(CorruptCheckpointError, match=one.url):
        replicated.verify(None, Progress())


def test_damage_is_not_copied_and_costs_the_mirror_nothing(manage, one):
    mirrored(manage(one), 1)
    save_to(alone := manage(keep=1), step=1)
    flip_bit(alone.primary.backend, f"checkpoint.1/{SHARD}")
    with pytest.raises(StorageError, match=r"lacks checkpoint 1.*checksum"):
        (replicated := manage(one, keep=1)).wait()
    with pytest.raises(StorageError, match=r"lacks checkpoint 1.*checksum"):
        replicated.wait()
    assert (numbers(one.run), leftovers(one.backend)) == ([0], [])


def test_another_id_under_the_same_number_is_an_error_and_is_left_alone(manage, one):
    theirs = fake().put(one.backend, "checkpoint.0").manifest
    ours = save_to(manage())
    replicated = manage(one, keep=1)
    with pytest.raises(StorageError, match=f"its id is {theirs.id}, not {ours.id}"):
        replicated.wait()
    assert [copy.manifest.id for copy in replicated.select().find(0).open()[1]] == [ours.id]
    later = mirrored(replicated, 1)[0]
    assert [c.id for c in whole_checkpoints(one.backend)] == [theirs.id, later.id]


def test_retention_applies_in_each_place(manage, one):
    replicated = manage(one, keep=keep_best("loss"))
    for loss in (3, 1, 2, 4):
        save_to(replicated, metrics={"loss": loss})
        replicated.wait()
    assert [numbers(run) for run in replicated.runs] == [[1, 3], [1, 3]]
    assert [c.number for c in replicated.prune(1, dry_run=True)] == [1]
    assert [c.number for c in replicated.prune(1)] == [1]
    assert [numbers(run) for run in replicated.runs] == [[3], [3]]


def test_pins_are_carried_over_and_outlive_the_node(manage, one):
    old = manage(one)
    mirrored(old, 4)
    old.pin(0), old.pin(1)
    manage().pin(2)  # As the command line would, knowing no mirror.
    old.wait()
    old.unpin(1)
    old.wait()
    assert [c.pinned for c in one.run.list()] == [True, False, True, False]
    wipe(old)
    replicated = manage(one, keep=1)
    replicated.pin(3)
    mirrored(replicated, 1)
    assert numbers(one.run) == [0, 2, 3, 4]


@pytest.mark.parametrize("is_copied", [True, False])
@pytest.mark.parametrize("pins_again", [True, False])
def test_an_unpin_that_overtakes_its_pin_leaves_the_mirror_as_the_primary(
    manage, one, is_copied, pins_again
):
    replicated = manage(one)
    one.is_down = not is_copied
    save_to(replicated)
    if is_copied:
        replicated.wait()
    one.holds = lambda verb, path: verb == "write" and path.endswith("pinned")
    replicated.pin(0)
    one.is_down = False
    assert one.reached.wait(60)
    replicated.unpin(0)
    if pins_again:
        replicated.pin(0)
    one.released.set()
    replicated.wait()
    assert [c.pinned for c in one.run.list()] == [pins_again]


def test_a_delete_reaches_every_place_or_raises(manage, one, two):
    replicated = manage(one, two)
    mirrored(replicated, 2)
    one.is_down = True
    with pytest.raises(StorageError, match="delete it again"):
        replicated.delete(1)
    one.is_down = False
    replicated.delete(1)
    replicated.wait()
    assert [numbers(run) for run in replicated.runs] == [[0], [0], [0]]


def test_a_delete_during_the_copy_is_not_undone_by_it(manage, one):
    one.holds = lambda verb, path: verb == "create" and path.endswith("manifest.json")
    replicated = manage(one)
    save_to(replicated)
    assert one.reached.wait(60)
    replicated.delete(0)
    one.released.set()
    replicated.wait()
    assert (one.published, replicated.latest()) == ([0], None)


def test_a_manager_that_has_not_saved_pins_in_the_mirrors_but_starts_no_copy(manage, one, two):
    """So does every rank but the first."""
    mirrored(manage(one), 1)
    save_to(manage())
    two.is_down = True
    replicated = manage(one, two, keep=1)
    (
        replicated.latest(),
        replicated.select().find(1),
        replicated.list(),
        replicated.pin(0),
        replicated.pin(1),
    )
    assert not any(mirror._asked for mirror in replicated._mirrors)
    assert [(c.number, c.pinned) for c in one.run.list()] == [(0, True)]


@pytest.mark.parametrize("verb", ["pin", "unpin", "delete"])
def test_a_record_of_another_run_is_refused_where_only_a_mirror_has_its_number(
    manage, one, two, verb
):
    own, foreign = save(one.run), save(two.run)
    with pytest.raises(CheckpointNotFoundError, match="another checkpoint"):
        getattr(manage(one), verb)(foreign)
    assert one.run.list() == [own]


def test_after_a_resume_by_number_a_save_is_numbered_after_a_mirror_that_is_ahead(manage, one):
    mirrored(manage(one), 1)
    save(one.run), save(one.run)
    replicated = manage(one)
    assert next(replicated.select(0).candidates()).best.number == 0
    one.holds = lambda verb, path: True
    assert save_to(replicated).number == 3


def test_wait_says_so_if_a_resume_would_prefer_the_mirrors_to_the_last_save(manage, one):
    mirrored(old := manage(one, keep=1), 3)
    wipe(old)
    one.is_down = True
    replicated = manage(one)
    assert save_to(replicated).number == 0
    one.is_down = False
    with pytest.raises(StorageError, match=r"checkpoint\.2.*Save again"):
        replicated.wait()
    assert mirrored(replicated, 1) == [replicated.latest()]


def test_a_mirror_that_is_ahead_is_no_error_for_a_manager_that_has_not_saved(manage, one):
    mirrored(manage(one), 1)
    save(one.run)
    manage(one, keep=1).wait()
    assert numbers(one.run) == [0, 1]


def test_a_run_is_not_called_all_damaged_while_a_mirror_is_silent(manage, one):
    mirrored(replicated := manage(one), 1)
    flip_bit(replicated.primary.backend, "checkpoint.0/manifest.json")
    one.is_down = True
    with pytest.raises(StorageError, match="unreachable"):
        replicated.latest()


def test_a_short_copy_of_the_newest_does_not_pass_for_one(manage, one):
    mirrored(manage(one), 2)
    one.backend.remove(f"checkpoint.1/{SHARD}")
    with pytest.raises(StorageError, match=f"lacks checkpoint 1.*{SHARD}"):
        manage(one, keep=1).wait()
    assert numbers(one.run) == [0, 1]


def test_the_best_outlives_the_node_and_the_prunes_of_the_next(manage, one):
    for losses in ([3, 1, 2], [4, 5]):
        replicated = manage(one, keep=keep_best("loss"))
        for loss in losses:
            save_to(replicated, metrics={"loss": loss})
            replicated.wait()
        wipe(replicated)
    assert manage(one).best("loss").metrics == {"loss": 1}


def test_gc_collects_in_the_mirrors_too(manage, one):
    one.run.claim(fake().id).leave()
    assert manage(one).gc(0) == [f"{one.url}/checkpoint.0.tmp"]


@pytest.mark.parametrize(
    "mirrors", ["memory://a", None, [3], [("memory://a", "key")], ["memory://a/b", "memory://a/b/"]]
)
def test_mirrors_that_make_no_sense_are_refused(disk_store, mirrors):
    with pytest.raises(ConfigError):
        ReplicatedRun(disk_store.url, mirrors=mirrors, config=SERIAL)


def test_the_path_cannot_be_its_own_mirror(disk_store):
    with pytest.raises(ConfigError, match="given twice"):
        ReplicatedRun(disk_store.url, mirrors=[f"file://{disk_store.url}/"], config=SERIAL)
