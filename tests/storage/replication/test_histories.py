"""A job that returns to a node with an old disk, and meets two histories under the same numbers."""

import gc
import json
import shutil
import threading
import weakref
from datetime import datetime, timedelta, timezone

import pytest
import torch

from ckptmgr import CheckpointManager, StorageError, keep_best
from ckptmgr.cli.app import run
from ckptmgr.format.history import MAX_LOSING, MAX_WRITERS, History
from ckptmgr.pipeline.save import indexing
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.backends.disk import DiskBackend
from tests.support.runs import SERIAL, fake, flip_bit

NOON = datetime(2025, 1, 1, 12, tzinfo=timezone.utc)


@pytest.fixture
def old(tmp_path):
    return tmp_path / "old"


@pytest.fixture
def new(tmp_path):
    return tmp_path / "new"


@pytest.fixture
def mirror(tmp_path):
    return tmp_path / "mirror"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A loaded machine must not pass for a slow mirror."""
    monkeypatch.setattr("ckptmgr.storage.replication.replicated_run._FIRST_LISTING", 60)
    monkeypatch.setattr("ckptmgr.storage.replication.lineage._MEETING", 60)


def job(path, mirrors, *steps, resumes=True, number=None, **options):
    """One process's life. Returns the step that it resumed from."""
    state = {"step": -1}
    with CheckpointManager(path, mirrors=mirrors, **options) as manager:
        if resumes:
            manager.resume(state, number)
        for step in steps:
            manager.save({"step": step}, step=step, metrics={"loss": step})
            manager.wait()
    return state["step"]


def stored(path):
    """The step of every checkpoint in a folder, by number."""
    manifests = path.glob("checkpoint.*/manifest.json")
    return {int(m.parent.suffix[1:]): json.loads(m.read_text())["step"] for m in manifests}


def put(path, number, step, minutes):
    """A checkpoint whose manifest has no history, as the first release wrote them."""
    checkpoint = fake(step, created=NOON + timedelta(minutes=minutes))
    checkpoint.put(open_backend(path, config=SERIAL), f"checkpoint.{number}")


def backend_of(path):
    return open_backend(path, config=SERIAL)


@pytest.fixture
def forked(old, new, mirror):
    """The old disk has 100, 200 and 300. The mirror has 100 and 5000."""
    job(old, [mirror], 100)
    job(old, [], 200, 300, resumes=False)
    job(new, [mirror], 5000)


@pytest.fixture
def outage(monkeypatch, mirror):
    """While it is set, the mirror cannot be listed."""
    event, real = threading.Event(), DiskBackend.list

    def listing(backend, *args, **kwargs):
        if event.is_set() and backend.local_path == mirror:
            raise StorageError("unreachable")
        return real(backend, *args, **kwargs)

    monkeypatch.setattr(DiskBackend, "list", listing)
    return event


def test_the_history_that_went_on_wins_and_the_other_is_left_alone(forked, old, mirror, caplog):
    assert job(old, [mirror], 5100, 5200, keep=1) == 5000
    assert f"{old}/checkpoint.2 is on a losing branch" in caplog.text
    assert stored(old) == {1: 200, 2: 300, 4: 5200}
    assert stored(mirror) == {4: 5200}
    # The manifests remember it, also for a manager that has no mirror.
    assert job(old, [], 5300, keep=keep_best("loss")) == 5200
    assert stored(old) == {1: 200, 2: 300, 4: 5200, 5: 5300}
    with CheckpointManager(old, keep=1) as manager:
        assert manager.best("loss").step == 5200
        assert [c.step for c in manager.prune()] == [5200]
        manager.delete(1), manager.delete(2)
    assert stored(old) == {5: 5300}


def test_a_prune_or_a_wait_with_no_resume_passes_over_the_losing_branch(
    forked, old, mirror, tmp_path
):
    with CheckpointManager(old, mirrors=[tmp_path / "empty", mirror], keep=1) as manager:
        manager.wait()
        assert [c.step for c in manager.list()] == [100, 5000]
        assert manager.prune() == []
    assert (stored(old), stored(mirror)) == ({0: 100, 1: 200, 2: 300}, {0: 100, 1: 5000})
    assert not {200, 300} & set(stored(tmp_path / "empty").values())


def test_ls_marks_the_losing_branch(forked, old, mirror, capsys):
    job(old, [mirror], 5100)
    assert run(["ls", str(old), "--json", "--all"]) == 0
    listed = capsys.readouterr().out
    assert [e["status"] for e in json.loads(listed)] == ["ok", *["losing branch"] * 2, "ok"]
    assert run(["ls", str(old)]) == 0
    assert capsys.readouterr().out.count("losing branch") == 2


def test_a_resume_falls_back_within_the_history_that_won(forked, old, mirror):
    job(old, [mirror], 5100)
    for path in (old, mirror):
        flip_bit(backend_of(path), "checkpoint.3/index.json")
    state = {"step": 0}
    assert CheckpointManager(old).resume(state).step == 100
    with CheckpointManager(old, mirrors=[mirror]) as manager:
        assert manager.resume(state).step == 5000


def test_a_shared_number_means_the_winner_and_a_record_means_itself(forked, old, mirror):
    stale = CheckpointManager(old).list()[1]
    with CheckpointManager(old, mirrors=[mirror]) as manager:
        assert manager.load(1) == {"step": 5000}
        assert manager.load(stale) == {"step": 200}
        manager.pin(1)
        assert (mirror / "checkpoint.1/pinned").exists()
        manager.unpin(1)
        assert not list(old.parent.glob("*/*/pinned"))
        manager.delete(stale)
    assert (stored(old), stored(mirror)) == ({0: 100, 2: 300}, {0: 100, 1: 5000})


def test_naming_a_checkpoint_of_the_losing_branch_makes_it_win(forked, old, new, mirror):
    assert job(old, [mirror], 400, number=2, keep=1) == 300
    assert (stored(old), stored(mirror)) == ({3: 400}, {1: 5000, 3: 400})
    assert job(new, [mirror]) == 400


def test_after_a_resume_of_an_older_number_the_later_ones_are_pruned_as_usual(old, mirror, caplog):
    job(old, [mirror], 100, 200, 300)
    assert job(old, [mirror], 110, number=0, keep=2) == 100
    assert stored(old) == stored(mirror) == {2: 300, 3: 110}
    assert job(old, [mirror]) == 110
    assert "losing" not in caplog.text


def test_the_generation_decides_before_the_clock_and_the_number_within_one_history(
    old, new, mirror, monkeypatch
):
    class Backwards(datetime):
        minutes = 0

        @classmethod
        def now(cls, tz=None):
            cls.minutes += 1
            return NOON - timedelta(minutes=cls.minutes)

    monkeypatch.setattr(indexing, "datetime", Backwards)
    job(old, [mirror], 100)
    job(old, [], 200, 300, resumes=False, keep=1)
    assert CheckpointManager(old, mirrors=[mirror]).latest().step == 300
    job(new, [mirror], 5000)
    assert CheckpointManager(old, mirrors=[mirror]).latest().step == 5000


def test_of_two_equal_generations_the_later_wins(old, new, mirror):
    job(old, [mirror], 100)
    job(old, [], 200, 300)
    job(new, [mirror], 5000)
    assert job(old, [mirror]) == 5000


def test_without_histories_the_later_wins_and_the_other_is_kept(old, mirror):
    put(old, 0, 100, 0)
    shutil.copytree(old, mirror)
    put(old, 1, 200, 1), put(old, 2, 300, 2), put(mirror, 1, 5000, 3)
    with CheckpointManager(old, mirrors=[mirror], keep=1) as manager:
        assert manager.latest().step == 5000
        manager.load()
        manager.save({}, step=5100)
    assert (stored(old), stored(mirror)) == ({1: 200, 2: 300, 3: 5100}, {3: 5100})


def test_without_histories_a_shared_checkpoint_lets_the_number_decide(old, mirror):
    put(old, 0, 100, 10)
    shutil.copytree(old, mirror)
    put(old, 1, 200, 0)
    assert CheckpointManager(old, mirrors=[mirror]).latest().step == 200


def test_a_job_that_resumed_an_old_disk_in_an_outage_harms_no_higher_generation(
    forked, old, new, mirror, outage
):
    job(new, [mirror], 6000)
    outage.set()
    manager = CheckpointManager(old, mirrors=[mirror], keep=1)
    assert manager.resume({"step": 0}).step == 300
    manager.save({"step": 400}, step=400)
    outage.clear()
    for step in (500, 600):
        with pytest.raises(StorageError, match="losing branch and is not mirrored"):
            manager.wait()
        manager.save({"step": step}, step=step)
    assert stored(mirror) == {0: 100, 1: 5000, 2: 6000}
    assert manager.resume({"step": 0}).step == 6000
    manager.close()


def test_a_branch_that_a_mirror_held_during_an_outage_outlives_the_restarts(
    old, new, mirror, outage
):
    job(old, [mirror], 100, resumes=False)
    job(old, [mirror], 200, 300, resumes=False)
    shutil.copytree(mirror / "checkpoint.0", new / "checkpoint.0")
    outage.set()
    with CheckpointManager(new, mirrors=[mirror], keep=1) as manager:
        manager.resume({"step": 0})
        for step in (110, 120, 130):
            manager.save({"step": step}, step=step)
        outage.clear()
    assert job(new, [mirror], 140, 150, keep=1) == 130
    assert stored(mirror) == {1: 200, 2: 300, 5: 150}
    assert [c.step for c in CheckpointManager(mirror).list()] == [150]


def test_jobs_that_write_to_one_primary_share_one_history(old, mirror, caplog):
    options = {"mirrors": [mirror], "keep": 1}
    with CheckpointManager(old, **options) as one, CheckpointManager(old, **options) as two:
        for step, manager in enumerate([one, two, one, two]):
            manager.save({}, step=step)
            manager.wait()
    assert stored(old) == stored(mirror) == {3: 3}
    assert "losing" not in caplog.text


@pytest.mark.parametrize(
    ("resumes", "keep", "same_disk", "warns"),
    [
        (False, 1, False, True),
        (True, 1, False, False),
        (False, 5, False, False),
        (False, 1, True, False),
    ],
)
def test_a_manager_that_never_resumed_warns_before_it_prunes_another_run(
    old, new, mirror, caplog, resumes, keep, same_disk, warns
):
    job(old, [mirror], 100, 200)
    with caplog.at_level("INFO"):
        job(old if same_disk else new, [mirror], 1, resumes=resumes, keep=keep)
    assert ("never resumed" in caplog.text.partition(f"Pruned {mirror}")[0]) == warns
    assert len(stored(mirror)) == min(keep, 3)


def test_the_requests_do_not_grow_with_the_run(old, mirror, monkeypatch):
    calls = []

    def counting(real):
        def counted(*args, **kwargs):
            calls.append(threading.current_thread().name)
            return real(*args, **kwargs)

        return counted

    for verb in ("list", "read"):
        monkeypatch.setattr(DiskBackend, verb, counting(getattr(DiskBackend, verb)))
    costs = []
    for count in (2, 12):
        job(old, [mirror], *range(count))
        with CheckpointManager(old, mirrors=[mirror]) as manager:
            calls.clear()
            manager.latest()
            manager.save({"step": 0})
            costs.append(sum(name != "ckptmgr-mirror" for name in calls))
    assert costs[0] == costs[1]


def test_a_history_stays_small_however_often_the_run_restarts():
    first = history = History(writer="first", generation=0, ancestry={"first": 0})
    for number in range(1, 400):
        lost = {f"lost{number}": (number, number)}
        history = history.continued(f"{number:016x}", number * 2500).rejecting(lost).trimmed()
    assert (len(history.ancestry), len(history.losing)) == (MAX_WRITERS, MAX_LOSING)
    assert history.may_include(first)
    assert not history.includes(first)


def test_the_release_reads_a_manifest_with_a_history(old, on_release):
    job(old, [], 100)
    assert json.loads((old / "checkpoint.0/manifest.json").read_text())["history"]["ancestry"]
    snippet = "import sys; print(ckptmgr.CheckpointManager(sys.argv[1]).verify().step)"
    assert on_release(snippet, old).strip() == "100"


def test_a_dropped_manager_finishes_its_copies_and_frees_the_rest(old, mirror, outage):
    before = set(threading.enumerate())
    outage.set()
    manager = CheckpointManager(old, mirrors=[mirror])
    manager.save_async({"w": torch.ones(1000)}, step=7).result()
    parts = [weakref.ref(part) for part in (manager._saver, manager._replicated)]
    del manager
    gc.collect()
    outage.clear()
    while threads := set(threading.enumerate()) - before:
        (thread := threads.pop()).join(20)
        assert not thread.is_alive(), thread
    gc.collect()
    assert stored(mirror) == {0: 7}
    assert [part() for part in parts] == [None, None]
