import shutil

import pytest

from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from ckptmgr.format.files import BLOCK, describe
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.sources import MemorySource
from tests.support.fake import build_checkpoint
from tests.support.transfers import (
    Watched,
    blocks,
    claim,
    flipped,
    load,
    make_transfer,
    noise,
    save,
    stored_bytes,
)

FROZEN, ID = noise(6 * BLOCK + 9), "0" * 32


@pytest.fixture(params=["disk", "memory"])
def backend(request):
    return Watched(request.getfixturevalue(f"{request.param}_store").open())


class Counted(MemorySource):
    def __init__(self, name, data):
        super().__init__(name, data)
        self.memory, self.filled = None, []

    def fill(self, view, offset):
        self.filled.append(len(view))
        super().fill(view, offset)


def test_an_unchanged_file_is_reused_under_any_name_and_outlives_its_source(store, tmp_path):
    backend, transfer = store.open(), make_transfer(tmp_path)
    first = save(transfer, backend, "1", {"frozen": FROZEN, "hot": blocks(2, 1)})
    files = {"files/new/name": FROZEN, "hot": blocks(2, 2)}
    second = save(transfer, backend, "2", files, first)
    copies = backend.copy("1/hot", "1/probe")
    assert second.stats.bytes_reused == (len(FROZEN) if copies else 0)
    moved = max(second.stats.bytes_written, second.stats.bytes_uploaded)
    assert moved + second.stats.bytes_reused == second.replica.manifest.nbytes
    assert second.records[0] == describe("files/new/name", FROZEN)
    backend.remove("1/frozen")
    assert load(make_transfer(), second.replica)[0] == files


def test_on_a_disk_it_is_a_hard_link(disk_store):
    backend, transfer = disk_store.open(), make_transfer()
    save(transfer, backend, "2", {"f": FROZEN}, save(transfer, backend, "1", {"f": FROZEN}))
    assert (backend.local_path / "1/f").samefile(backend.local_path / "2/f")


@pytest.mark.parametrize("at", [0, BLOCK, 3 * BLOCK, 5 * BLOCK + 1, len(FROZEN) - 1])
def test_one_changed_bit_anywhere_is_seen(backend, at):
    transfer = make_transfer()
    first = save(transfer, backend, "1", {"f": FROZEN})
    second = save(transfer, backend, "2", {"f": flipped(FROZEN, at)}, first)
    assert second.stats.bytes_reused == 0
    assert stored_bytes(backend, "2/f") == flipped(FROZEN, at)
    assert stored_bytes(backend, "1/f") == FROZEN


def test_the_right_one_of_several_near_twins_is_taken(backend):
    transfer = make_transfer()
    near = {f"f{i}": flipped(FROZEN, i * BLOCK) for i in (0, 1, 2, 4)}
    first = save(transfer, backend, "1", near)
    save(transfer, backend, "2", {"f0": near["f2"]}, first)
    assert backend.of("copy") == [("1/f2", "2/f0")]


@pytest.mark.parametrize(
    ("changed", "most"),
    [(range(1, 320), 2 * BLOCK), ([1], 2 * BLOCK + 17 * MIB)],
    ids=["all but the header", "one early block"],
)
def test_a_changed_file_is_given_up_early(backend, changed, most):
    old = bytes(320 * BLOCK)
    new = bytearray(old)
    for block in changed:
        new[block * BLOCK] = 1
    transfer, source = make_transfer(), Counted("f", new)
    first = save(transfer, backend, "1", {"f": old})
    claim(backend, "2")
    transfer.write(backend, "2", ID, [source], Progress(), first.as_previous)
    assert 0 < sum(source.filled) - len(new) <= most
    assert not backend.of("copy")


def test_incremental_false_turns_it_off(backend):
    transfer = make_transfer(incremental=False)
    second = save(
        transfer, backend, "2", {"f": FROZEN}, save(transfer, backend, "1", {"f": FROZEN})
    )
    assert second.stats.bytes_reused == 0
    assert not backend.of("copy")


@pytest.mark.parametrize("data", [None, FROZEN[:-1], FROZEN + b"x"], ids=["gone", "short", "long"])
def test_a_source_that_is_gone_or_has_the_wrong_size_is_not_copied(store, data):
    backend, transfer = store.open(), make_transfer()
    first = save(transfer, backend, "1", {"f": FROZEN})
    backend.remove("1/f")
    if data is not None:
        backend.write("1/f", data)
    save(transfer, backend, "2", {"f": FROZEN}, first)
    assert stored_bytes(backend, "2/f") == FROZEN


@pytest.mark.parametrize("how", ["refused", "fails", "fails when done"])
def test_a_failed_copy_is_written_normally_and_never_into_the_old_file(backend, how):
    transfer, copy = make_transfer(), backend.copy

    def broken(source, target):
        if how == "refused":
            return False
        if how == "fails when done":
            copy(source, target)
        raise StorageError("no copy today")

    first = save(transfer, backend, "1", {"f": FROZEN})
    backend.copy = broken
    second = save(transfer, backend, "2", {"f": FROZEN}, first)
    assert second.stats.bytes_reused == 0
    assert stored_bytes(backend, "2/f") == FROZEN
    if backend.local_path:
        assert (backend.local_path / "2/f").stat().st_nlink == 1


def test_a_link_does_not_bring_back_a_folder_that_was_taken_away(disk_store):
    backend, transfer = disk_store.open(), make_transfer()
    first = save(transfer, backend, "1", {"f": FROZEN})
    with pytest.raises(StorageError):
        transfer.write(backend, "2", ID, [MemorySource("f", FROZEN)], Progress(), first.as_previous)
    assert not (backend.local_path / "2").exists()


def test_a_copy_between_places_does_not_fetch_what_the_target_has(backend, memory_store):
    origin, transfer = Watched(memory_store.sibling().open()), make_transfer()
    checkpoint = build_checkpoint({"f": FROZEN})
    source = transfer.reader([checkpoint.put(origin, "2")], Progress()).source(
        checkpoint.record("f")
    )
    first = save(transfer, backend, "1", {"f": FROZEN})
    claim(backend, "2")
    origin.calls.clear()
    transfer.write(backend, "2", ID, [source], Progress(), first.as_previous)
    assert stored_bytes(backend, "2/f") == FROZEN
    assert not origin.calls


def test_a_reused_file_is_linked_in_the_cache_too(memory_store, tmp_path):
    backend, transfer = memory_store.open(), make_transfer(tmp_path)
    first = save(transfer, backend, "1", {"f": FROZEN})
    second = save(transfer, backend, "2", {"g": FROZEN}, first)
    cache = transfer.cache
    assert (cache.folder(first.id) / "f").samefile(cache.folder(second.id) / "g")
    cache.settle(second.id)
    assert load(transfer, second.replica)[1].bytes_downloaded == 0


@pytest.mark.parametrize("had", ["nothing", "a part"])
def test_a_reused_file_that_the_cache_lacks_is_put_there(memory_store, tmp_path, had):
    backend, transfer = memory_store.open(), make_transfer(tmp_path / "cache")
    first = save(transfer, backend, "1", {"f": FROZEN})
    shutil.rmtree(tmp_path / "cache")
    if had == "a part":
        wanted = [(first.records[0], [(0, 1), (len(FROZEN) - 1, len(FROZEN))])]
        transfer.reader([first.replica], Progress()).read(wanted, lambda *_: None)
    second = save(transfer, backend, "2", {"f": FROZEN}, first)
    assert second.stats.bytes_uploaded == 0
    assert load(transfer, second.replica)[1].bytes_downloaded == 0


def test_a_repair_in_the_cache_leaves_the_linked_entry_alone(memory_store, tmp_path):
    backend, transfer = memory_store.open(), make_transfer(tmp_path)
    first = save(transfer, backend, "1", {"f": FROZEN})
    second = save(transfer, backend, "2", {"f": FROZEN}, first)
    old, new = (transfer.cache.folder(saved.id) / "f" for saved in (first, second))
    old.write_bytes(flipped(FROZEN, BLOCK))
    assert load(transfer, second.replica)[1].bytes_downloaded == BLOCK
    assert (old.read_bytes(), new.read_bytes()) == (flipped(FROZEN, BLOCK), FROZEN)


def chain(transfer, backend, files, count, last=None):
    """Further saves of the same files, each with the names that it did not take on trust."""
    for number in range(int(last.replica.folder) + 1 if last else 0, 1000)[:count]:
        last = save(transfer, backend, str(number), files, last)
        checks = last.made.checks
        yield last, {name for name in files if checks[name].save == last.made.save}


def test_checks_are_spread_by_bytes_and_none_is_older_than_reverify_every(backend):
    files = {f"f{i}": blocks(1, i) for i in range(8)}
    saves = list(chain(make_transfer(reverify_every=4), backend, files, 10))[1:]
    for start in range(len(saves) - 3):
        assert sorted(n for _, due in saves[start : start + 4] for n in due) == sorted(files)
    for saved, due in saves:
        stats, index = saved.stats, saved.replica.manifest.index.size
        moved = stats.bytes_read if backend.local_path else stats.bytes_uploaded
        assert len(due) == 2 and 2 * BLOCK <= moved <= 2 * BLOCK + index
        assert stats.bytes_reused >= (8 if backend.local_path else 6) * BLOCK


def test_by_default_a_file_is_checked_every_8_saves_on_a_disk_and_100_in_a_bucket(backend):
    every = 8 if backend.local_path else 100
    saves = chain(make_transfer(), backend, {"f": FROZEN}, every + 2)
    assert [i for i, (_, due) in enumerate(saves) if due] == [0, every]


@pytest.mark.parametrize("when", ["before", "during the copy"])
@pytest.mark.parametrize("what", ["checkpoint", "file"])
def test_a_copy_is_tied_to_the_file_that_was_checked(backend, when, what, caplog):
    transfer, other = make_transfer(), flipped(FROZEN, BLOCK)
    first = save(transfer, backend, "1", {"f": FROZEN})

    def replace(verb="copy", path="1/f"):
        if (verb, path) == ("copy", "1/f"):
            backend.inner.write("1/f", other)
            if what == "checkpoint":
                backend.inner.write("1/manifest.json", build_checkpoint({}).manifest_bytes)

    if when == "before":
        replace()
    else:
        backend.before = replace
    save(transfer, backend, "2", {"f": FROZEN}, first)
    assert (stored_bytes(backend, "2/f"), stored_bytes(backend, "1/f")) == (FROZEN, other)
    assert ("is damaged" in caplog.text) == (what == "file")


def test_a_copy_from_a_remote_store_reads_a_due_file_back_in_the_target(memory_store, caplog):
    origin, target = Watched(memory_store.sibling().open()), memory_store.open()
    transfer, checkpoint = make_transfer(reverify_every=1), build_checkpoint({"f": FROZEN})
    reader = transfer.reader([checkpoint.put(origin, "2")], Progress())
    first = save(transfer, target, "1", {"f": FROZEN})
    for folder, data in (("2", FROZEN), ("3", flipped(FROZEN, 7))):
        target.write("1/f", data)
        origin.calls.clear()
        sources = [reader.source(checkpoint.record("f"))]
        transfer.write(target, folder, ID, sources, Progress(), first.as_previous)
        assert stored_bytes(target, f"{folder}/f") == FROZEN
        assert bool(origin.calls) == ("fails its checksum" in caplog.text) == (data != FROZEN)
