import math
import os
import threading
from collections import Counter

import pytest

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    StorageError,
    UnsupportedFormatError,
)
from ckptmgr.retention import keep_best, keep_last, keep_numbers
from ckptmgr.storage.run.run import Run
from tests.support.fake import build_checkpoint
from tests.support.runs import (
    SERIAL,
    SHARD,
    RemoteFolder,
    Watched,
    backend_maker,
    contents_of,
    fake,
    files_of,
    flip_bit,
    leave_unfinished,
    numbers,
    open_run,
    save,
)

NEWER = b'{"checksum":"%s","format":3}' % (b"0" * 32)


@pytest.fixture(params=["disk", "object"])
def run(request):
    return open_run(backend_maker(request.param, request)())


def fill(run, count):
    return [save(run, step) for step in range(count)]


def folders(run):
    return [entry.name.removeprefix("checkpoint.") for entry in run.backend.list("")]


def test_the_verbs_work_on_every_store(store):
    run, other = open_run(store.open(), CheckpointConfig()), open_run(store.open())
    assert (other.list(), other.latest(), other.gc()) == ([], None, [])
    saved = [save(run, step, metrics={"loss": loss}) for step, loss in enumerate([3, 1, 2, 4])]
    # What another process saved is seen at once.
    assert (other.list(), other.latest()) == (saved, saved[3])
    other.pin(saved[0])
    assert run.prune(keep_best("loss")) == [saved[2]]
    assert [(c.number, c.pinned) for c in other.list()] == [(0, True), (1, False), (3, False)]
    other.unpin(0)
    save(run, 4, keep_last(1))
    assert folders(other) == ["4"]
    run.close()
    other.close()


def test_reading_only_lists_and_reads(run):
    fill(run, 2)
    leave_unfinished(run)
    watched = Watched(run.backend)
    reader = open_run(watched)
    assert watched.calls == []
    reader.list(), reader.latest(), reader.survey(), reader.previous()
    assert [c.number for c in reader.prune(1, dry_run=True)] == [0]
    assert {verb for verb, _ in watched.calls} == {"list", "read"}


def test_three_of_twelve_are_kept_in_number_order_whatever_the_steps_and_file_times(disk_store):
    run = open_run(disk_store.open())
    for step in [*range(0, 770, 70), 100]:
        save(run, step)
    for path in run.backend.local_path.rglob("*"):
        os.utime(path, (1e9, 1e9))
    assert [c.number for c in run.prune(3)] == list(range(9))
    assert [(c.number, c.step) for c in run.list()] == [(9, 630), (10, 700), (11, 100)]
    assert run.latest().step == 100


@pytest.mark.parametrize(("mode", "best"), [("min", 1), ("max", 2)])
def test_a_nan_metric_never_pushes_the_best_out(run, mode, best):
    for loss in [math.nan, 1.0, 2.0, math.nan, math.nan]:
        save(run, rule=keep_best("loss", mode=mode), metrics={"loss": loss})
    assert numbers(run) == [best, 4]


def test_no_rule_removes_the_newest(run):
    fill(run, 3)
    run.prune(keep_numbers())
    assert numbers(run) == [2]


def test_names_that_the_manager_did_not_make_are_never_removed(run):
    fill(run, 2)
    foreign = [
        "notes.txt",
        "checkpoint.0/eval/results.json",
        "checkpoint.0/model.safetensors",
        *(f"{folder}/{SHARD}" for folder in ["checkpoint.best", "checkpoint.01", "other.0"]),
        *(f"{folder}/{SHARD}" for folder in ["checkpoint.0.bak", "checkpoint.x.tmp"]),
    ]
    for name in foreign:
        run.backend.write(name, b"mine")
    save(run, 2, keep_last(1))
    run.gc(0)
    assert [n for n in files_of(run.backend) if not n.startswith("checkpoint.2/")] == sorted(
        foreign
    )
    assert [slot.number for slot in run.survey()] == [2]


def test_a_file_of_any_name_goes_if_the_index_lists_it(run):
    build_checkpoint({"odd/name.bin": b"x"}).put(run.backend, "checkpoint.0")
    save(run, 1, keep_last(1))
    assert folders(run) == ["1"]


def test_nothing_is_removed_through_a_symbolic_link(disk_store):
    base, run = open_run(disk_store.sibling().open()), open_run(disk_store.open())
    save(base)
    before = contents_of(base.backend)
    run.backend.local_path.mkdir()
    (run.backend.local_path / "checkpoint.0").symlink_to(base.backend.url_of("checkpoint.0"))
    save(run, 1, keep_last(1))
    with pytest.raises(ConfigError, match="symbolic link"):
        run.delete(0)
    assert (numbers(run), contents_of(base.backend)) == ([0, 1], before)


def test_two_prefixes_in_one_folder_are_two_runs(run):
    other = Run(run.backend, "checkpoint.0", SERIAL)
    for each in (run, other, run, other):
        save(each, rule=keep_last(1))
    assert folders(run) == ["0.1", "1"]


@pytest.mark.parametrize("prefix", ["", "a/b", "..", "a\\b", "a\n", "x" * 201, None, 3])
def test_a_prefix_that_is_no_plain_name_is_refused(disk_store, prefix):
    with pytest.raises(ConfigError, match="prefix"):
        Run(disk_store.open(), prefix, SERIAL)


def spoil(run, number, how):
    folder = f"checkpoint.{number}"
    if how == "flipped":
        flip_bit(run.backend, f"{folder}/manifest.json")
    elif how == "newer":
        run.backend.write(f"{folder}/manifest.json", NEWER)
    else:
        run.backend.remove(f"{folder}/{how}")


@pytest.mark.parametrize("how", ["flipped", "newer", "manifest.json"])
def test_one_whose_manifest_cannot_be_read_stays_and_fills_no_place(run, how):
    fill(run, 4)
    spoil(run, 0, how)
    spoil(run, 3, how)
    save(run, 4, keep_last(2))
    assert run.gc(0) == run.prune(2) == []
    assert (folders(run), numbers(run)) == (["0", "2", "3", "4"], [2, 4])
    run.delete(0)
    assert folders(run) == ["2", "3", "4"]


def test_one_that_a_reader_found_damaged_fills_no_place_and_goes_in_its_turn(run):
    fill(run, 3)
    run.catalog.damage.add(2)
    assert run.previous().manifest.step == 1
    save(run, 3, keep_last(2))
    assert numbers(run) == [1, 2, 3]
    save(run, 4, keep_last(2))
    assert numbers(run) == [3, 4]


def test_a_prune_checks_the_sizes_of_the_newest_before_it_trusts_it(run):
    fill(run, 4)
    spoil(run, 3, SHARD)
    run.backend.write(f"checkpoint.2/{SHARD}", b"short")
    open_run(run.backend).prune(1)
    assert folders(run) == ["1", "3"]


def test_a_prune_with_verify_reads_the_newest_through(run):
    fill(run, 2)
    flip_bit(run.backend, f"checkpoint.1/{SHARD}")
    assert [c.number for c in run.prune(1, dry_run=True)] == [0]
    assert run.prune(1, verify=True) == []


def test_a_prune_removes_nothing_if_nothing_is_whole(run):
    for saved in fill(run, 3):
        spoil(run, saved.number, SHARD)
    assert run.prune(1) == []


def test_a_checkpoint_that_cannot_be_deleted_holds_up_no_newer_one(run):
    def deny(verb, path):
        if verb == "remove" and path.startswith("checkpoint.0/"):
            raise StorageError("denied")

    fill(run, 3)
    with pytest.raises(StorageError, match="denied"):
        open_run(Watched(run.backend, before=deny)).prune(1)
    assert numbers(run) == [0, 2]


def test_latest_passes_damage_but_not_a_newer_format_and_never_calls_damage_empty(run, caplog):
    fill(run, 3)
    spoil(run, 2, "flipped")
    spoil(run, 1, "manifest.json")
    assert run.latest().number == 0
    assert caplog.text.count("Passing over the damaged checkpoint") == 2
    spoil(run, 0, "index.json")
    with pytest.raises(CorruptCheckpointError, match="Every checkpoint"):
        run.latest()
    spoil(run, 1, "newer")
    with pytest.raises(UnsupportedFormatError):
        run.latest()


@pytest.mark.parametrize("failing", ["", "checkpoint.1", "checkpoint.1/manifest.json"])
def test_an_outage_is_never_taken_for_an_empty_run_or_for_damage(run, failing):
    def fail(verb, path):
        if path == failing:
            raise StorageError("503")

    fill(run, 2)
    reader = open_run(Watched(run.backend, before=fail))
    for verb in (reader.latest, reader.list, lambda: reader.prune(1)):
        with pytest.raises(StorageError, match="503"):
            verb()


def test_one_listing_that_misses_both_old_and_new_is_not_taken_for_an_empty_run(run, monkeypatch):
    saved, whole_listing = save(run), run.backend.list

    def torn_once(folder, **options):
        monkeypatch.setattr(run.backend, "list", whole_listing)
        return ()

    for verb, expected in ((run.latest, saved), (run.list, [saved])):
        monkeypatch.setattr(run.backend, "list", torn_once)
        assert verb() == expected


def test_an_empty_folder_counts_as_nothing_but_takes_its_number(disk_store):
    run = open_run(disk_store.open())
    save(run)
    (run.backend.local_path / "checkpoint.4").mkdir()
    (run.backend.local_path / "checkpoint.5").write_text("a file")
    assert run.latest().number == 0
    assert save(run, 1, keep_last(2)).number == 6
    assert numbers(run) == [0, 6]


def test_a_survey_tells_the_state_of_each_number(run):
    fill(run, 4)
    spoil(run, 1, "flipped")
    spoil(run, 2, "newer")
    spoil(run, 3, "index.json")
    leave_unfinished(run)
    run.delete(save(run))
    slots = run.survey()
    assert [(s.number, s.status, s.checkpoint is not None, bool(s.reason)) for s in slots] == [
        (0, "ok", True, False),
        (1, "damaged", False, True),
        (2, "newer format", False, True),
        (3, "damaged", True, True),
        (4, "unfinished", False, True),
    ]


def test_a_pinned_checkpoint_is_not_deleted(run):
    fill(run, 1)
    run.pin(0)
    run.pin(0)
    with pytest.raises(ConfigError, match="Unpin it first"):
        run.delete(0)
    assert folders(run) == ["0"]


@pytest.mark.parametrize("verb", ["delete", "pin", "unpin"])
def test_an_absent_or_unfinished_number_is_not_found_and_nothing_changes(run, verb):
    leave_unfinished(run)
    before = files_of(run.backend)
    for number in (0, 1):
        with pytest.raises(CheckpointNotFoundError, match=f"checkpoint.{number}"):
            getattr(run, verb)(number)
    assert files_of(run.backend) == before


def test_a_pin_beside_a_dead_removers_marker_says_what_to_do(run, monkeypatch):
    monkeypatch.setattr("ckptmgr.storage.run.pins._PAUSES", (0.0,))
    fill(run, 2)
    run.backend.write("checkpoint.0.tmp/remove", b"")
    with pytest.raises(StorageError, match=r"gc\(older_than"):
        run.pin(0)
    run.gc(0)
    run.pin(0)
    assert run.prune(1) == []


@pytest.fixture(scope="module")
def thousand():
    return [fake(step, metrics={"loss": abs(step - 500)}) for step in range(1000)]


@pytest.fixture
def crowded(thousand, tmp_path):
    """A run of 1,000 checkpoints behind a backend that counts, and that is remote to the run."""
    for number, checkpoint in enumerate(thousand):
        folder = tmp_path / f"checkpoint.{number}"
        folder.mkdir()
        (folder / "index.json").write_bytes(checkpoint.files["index.json"])
        (folder / "manifest.json").write_bytes(checkpoint.manifest_bytes)
    return open_run(Watched(RemoteFolder(str(tmp_path), {}, SERIAL)), CheckpointConfig())


def requests(run, call):
    run.backend.calls.clear()
    call()
    return len(run.backend.calls)


def test_latest_and_a_save_with_keep_last_make_no_request_for_each_checkpoint(crowded):
    assert requests(crowded, crowded.latest) == 3
    assert requests(crowded, lambda: save(crowded, rule=keep_last(1000))) < 50
    assert sorted(crowded.catalog.names().finals) == list(range(1, 1001))


def test_nor_for_each_pinned_one_and_yet_an_unpinned_one_goes_in_time(crowded, tmp_path):
    for number in range(1000):
        (tmp_path / f"checkpoint.{number}" / "pinned").touch()
    assert requests(crowded, lambda: save(crowded, rule=keep_last(1))) < 60
    (tmp_path / "checkpoint.990" / "pinned").unlink()
    (tmp_path / "checkpoint.950" / "pinned").unlink()
    for _ in range(4):
        assert requests(crowded, lambda: save(crowded, rule=keep_last(1))) < 90
    assert set(range(1000)) - crowded.catalog.names().finals == {950, 990}


def test_other_rules_read_each_manifest_once(crowded):
    rule = keep_best("loss", 1000)
    save(crowded, rule=rule, metrics={"loss": 0})
    assert requests(crowded, lambda: save(crowded, rule=rule, metrics={"loss": 0})) < 50
    assert set(range(1002)) - crowded.catalog.names().finals == {0, 1}


def test_list_reads_manifests_concurrently(crowded):
    together = threading.Barrier(4, timeout=60)

    def meet(verb, path):
        if path in [f"checkpoint.{number}/manifest.json" for number in range(4)]:
            together.wait()

    crowded.backend.before = meet
    assert numbers(crowded) == list(range(1000))


def test_a_save_costs_a_fixed_handful_of_requests(memory_store):
    run = open_run(Watched(memory_store.open()))
    fill(run, 3)
    run.backend.calls.clear()
    save(run)
    verbs = Counter(verb for verb, _ in run.backend.calls if verb not in ("write", "remove_folder"))
    assert verbs == {"list": 6, "create": 2, "read": 1, "remove": 1}
