"""Tries on a real store what the promises need of it. `ckptmgr check` prints the findings."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Literal

from ckptmgr.config import MIB
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends.base import Backend
from ckptmgr_aio.pool import Pool, run_all

_RACERS, _ROUNDS = 8, 4
# More than one part of a bucket's multipart upload.
_LARGE = 17 * MIB
_SMALL = 100_000

_NOT_FIT = "Do not keep checkpoints there: save to a local disk, or to another store"


@dataclass(frozen=True)
class Finding:
    """The outcome of one probe. With "limited" the promises hold, at the cost in `detail`."""

    name: str
    status: Literal["ok", "limited", "failed", "not tried"]
    detail: str
    advice: str = ""


class _BrokenError(Exception):
    """The store answered, and wrongly."""


class _LimitedError(Exception):
    """The store lacks something that a run can do without. Its arguments are what, and advice."""


def _expect(holds: object, problem: str) -> None:
    if not holds:
        raise _BrokenError(problem)


class Probes:
    """Works in `folder`, which must be new. It uses the calls that saves and loads use.

    A probe can show that a store breaks a rule, and never that it always keeps it.
    """

    def __init__(self, backend: Backend, folder: str) -> None:
        self._backend, self._folder = backend, folder
        self._made: set[str] = set()

    def run(self) -> Iterator[Finding]:
        """Each finding as it comes. If nothing can be written, the rest is not tried."""
        can_write = True
        for name, probe, holds, advice in self._table():
            if not can_write:
                yield Finding(name, "not tried", "")
                continue
            try:
                probe()
            except _LimitedError as limit:
                yield Finding(name, "limited", *limit.args)
            except _BrokenError as problem:
                yield Finding(name, "failed", str(problem), advice)
            except StorageError as error:  # It comes with its own advice.
                yield Finding(name, "failed", error.strerror or str(error))
                can_write = name != "write"
            except (FileNotFoundError, FileExistsError) as error:
                state = "absent" if isinstance(error, FileNotFoundError) else "there already"
                yield Finding(name, "failed", f"a file was wrongly said to be {state}", advice)
            else:
                yield Finding(name, "ok", holds)

    def remove_files(self) -> None:
        """Delete what the probes wrote, without relying on a listing."""
        for path in sorted(self._made):
            self._backend.remove(path)

    def _table(self) -> list[tuple[str, Callable[[], None], str, str]]:
        """For each probe: its name, what holds if it passes, and the advice if it does not."""
        uncached = "Turn off any cache between here and the store, such as a CDN's or a mount's"
        table = [
            ("write", self._write, "a file reads back as it was last written", uncached),
            (
                "list",
                self._list,
                "a listing shows each file as soon as it is written",
                f"{uncached}. Until then a resume may miss the newest checkpoint",
            ),
            (
                "ranges",
                self._ranges,
                "a part of a file reads rightly",
                "Use an endpoint that honours Range, with no proxy that rewrites it. Until then "
                "intact checkpoints may be called damaged, so keep them",
            ),
            (
                "large file",
                self._large_file,
                "an upload in parts comes out whole",
                _NOT_FIT,
            ),
            (
                "create",
                self._create,
                f"of {_RACERS} writers that race for a name, one wins",
                "Let only one job at a time write to a run there",
            ),
            (
                "rename",
                self._rename,
                "a folder moves whole, and replaces no other",
                'Set backend="object", which needs no rename',
            ),
            (
                "copy",
                self._copy,
                "the store links or copies a file by itself",
                'Set config={"incremental": False}',
            ),
            (
                "delete",
                self._delete,
                "a deleted file is gone",
                "Allow deletes there: without them no save can release its claim, or prune",
            ),
            ("times", self._times, "listings have modification times", ""),
        ]
        return [row for row in table if row[0] != "rename" or self._backend.renames]

    def _write(self) -> None:
        for which in ("new", "replaced"):
            path, data = self._put("write/file")
            _expect(self._whole(path) == data, f"a {which} file reads back as other bytes")

    def _list(self) -> None:
        backend, top = self._backend, f"{self._folder}/list"
        _expect(not backend.list(top), "a folder that was never written is not listed as empty")
        sizes: dict[str, int] = {}
        for at in range(3):
            sizes[f"{at}/file"] = len(self._put(f"list/{at}/file", 10 + at)[1])
            folders = {entry.name for entry in backend.list(top) if entry.is_folder}
            _expect(str(at) in folders, "a new folder is missing from the next listing")
            listed = {entry.name: entry.size for entry in backend.list(top, recursive=True)}
            _expect(listed == sizes, "the next listing lacks a new file, or its right size")

    def _ranges(self) -> None:
        path, data = self._put("ranges/file")
        end = len(data)
        for start, stop in ((0, 10), (1, 2), (65536, 70000), (end - 5, end), (end - 5, end + 99)):
            found = self._backend.read(path, start, stop)
            _expect(found == data[start:stop], f"the bytes {start}:{stop} read as other bytes")

    def _large_file(self) -> None:
        path, data = self._path("large/file"), memoryview(os.urandom(_LARGE))
        parts = (data[at : at + 4 * MIB] for at in range(0, _LARGE, 4 * MIB))
        self._backend.write_parts(path, _LARGE, parts)
        _expect(self._whole(path, _LARGE) == data.obj, "a file that was sent in parts differs")

    def _create(self) -> None:
        path, data = self._put("create/taken")
        _expect(not self._wins(path, b"second"), "a file that exists was created again")
        _expect(self._whole(path) == data, "a create that was refused changed the file")
        start = threading.Barrier(_RACERS)
        bids = [b"writer %d" % at for at in range(_RACERS)]

        def race(path: str, bid: bytes) -> bool:
            with suppress(threading.BrokenBarrierError):
                start.wait(10)
            return self._wins(path, bid)

        with closing(Pool(_RACERS, "ckptmgr-check")) as pool:
            for turn in range(_ROUNDS):
                path = self._path(f"create/{turn}")
                won = run_all(pool, [partial(race, path, bid) for bid in bids], limit=_RACERS)
                winners = [bid for bid, wins in zip(bids, won, strict=True) if wins]
                _expect(len(winners) <= 1, f"{len(winners)} racing writers each created one name")
                # A winner whose answer was lost is told that it lost.
                _expect(self._whole(path) in (winners or bids), "a loser's bytes were stored")

    def _rename(self) -> None:
        backend, top = self._backend, f"{self._folder}/rename"
        data, other = self._put("rename/old/file")[1], self._put("rename/taken/file")
        moved = self._path("rename/new/file")
        with suppress(FileExistsError):
            backend.rename(f"{top}/old", f"{top}/taken")
            raise _BrokenError("a folder was renamed onto one that holds files")
        _expect(self._whole(other[0]) == other[1], "a rename that was refused changed its target")
        backend.rename(f"{top}/old", f"{top}/new")
        _expect(self._whole(moved) == data, "a renamed folder's file differs")
        _expect(not backend.list(f"{top}/old"), "a renamed folder is still under its old name")

    def _copy(self) -> None:
        (source, data), target = self._put("copy/source"), self._path("copy/target")
        cost = "so each save writes its unchanged shards again"
        try:
            copied = self._backend.copy(source, target)
        except StorageError as error:
            raise _LimitedError(
                f"a copy fails, {cost}: {error.strerror or error}",
                'Allow copies, or set config={"incremental": False}',
            ) from None
        if not copied:
            raise _LimitedError(f"the store cannot link or copy, {cost}", "")
        _expect(self._whole(target) == data, "a copy differs from its source")
        with suppress(StorageError):  # The next probe reports that.
            self._backend.remove(source)
        _expect(self._whole(target) == data, "a copy changed when its source was deleted")

    def _delete(self) -> None:
        backend, top = self._backend, f"{self._folder}/delete"
        single, *batch = paths = [self._put(f"delete/folder/{at}", 1)[0] for at in range(3)]
        # The first goes twice, as a retry deletes what is gone.
        for path in (single, single, *backend.remove_batch(batch)):
            backend.remove(path)
        backend.remove_folder(f"{top}/folder")
        for path in paths:
            with suppress(FileNotFoundError):
                self._whole(path)
                raise _BrokenError("a deleted file can still be read")
        _expect(not backend.list(top, recursive=True), "a deleted file is still listed")
        if backend.list(top):
            raise _LimitedError(
                "a folder stays listed after its files are deleted",
                "If the bucket keeps versions, let a lifecycle rule expire the old ones",
            )

    def _times(self) -> None:
        self._put("times/file", 1)
        if any(entry.modified is None for entry in self._backend.list(f"{self._folder}/times")):
            raise _LimitedError(
                "listings have no modification times, so a killed save never counts as stale",
                "After a crash, and while nothing writes there, run `ckptmgr gc --older-than 0`",
            )

    def _path(self, name: str) -> str:
        self._made.add(path := f"{self._folder}/{name}")
        return path

    def _put(self, name: str, size: int = _SMALL) -> tuple[str, bytes]:
        path, data = self._path(name), os.urandom(size)
        self._backend.write(path, data)
        return path, data

    def _whole(self, path: str, size: int = _SMALL) -> bytes:
        return self._backend.read(path, 0, size + 1)

    def _wins(self, path: str, data: bytes) -> bool:
        try:
            self._backend.create(path, data)
        except FileExistsError:
            return False
        return True
