"""The local cache of remote checkpoints: `cache_dir/<run>/<trainer>/<checkpoint id>/`."""

import logging
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from ckptmgr.config import GIB, CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.mangled import mangling_in
from ckptmgr.storage.backends.os_errors import as_storage_error
from ckptmgr.storage.backends.registry import backend_names
from ckptmgr.storage.cache import folders
from ckptmgr.storage.cache.folders import CacheEntry

log = logging.getLogger(__name__)

CacheDir = str | os.PathLike[str] | None


def cache_root(cache_dir: CacheDir = None) -> Path:
    """`cache_dir`, else $CKPTMGR_CACHE_DIR, else the user's cache folder; absolute."""
    if cache_dir is None:
        cache_dir = os.environ.get("CKPTMGR_CACHE_DIR") or None
    if cache_dir is None:
        from platformdirs import user_cache_dir

        cache_dir = user_cache_dir("ckptmgr")
    text = os.fspath(cache_dir) if isinstance(cache_dir, str | os.PathLike) else None
    if not isinstance(text, str) or not text or "\0" in text or "://" in text:
        raise ConfigError(
            f"cache_dir must be a local folder, None for the default, or False for no cache, "
            f"not {'a URL' if text and '://' in str(text) else repr(cache_dir)}"
        )
    if sign := mangling_in(text, backend_names()):
        raise ConfigError(f"cache_dir must be a local folder and no URL, but it {sign}")
    return Path(os.path.abspath(os.path.expanduser(text)))


def anchored(cache_dir: CacheDir | Literal[False]) -> CacheDir | Literal[False]:
    """`cache_dir` in a form that means the same after `chdir`.

    The default stays None, to be found again by whoever unpickles it, unless it is relative.
    """
    default = os.path.expanduser(os.environ.get("CKPTMGR_CACHE_DIR") or "/")
    if cache_dir is False or (cache_dir is None and os.path.isabs(default)):
        return cache_dir
    return cache_root(cache_dir)


class Cache:
    """One trainer's part of the cache of one run. A failure in it never fails a save or a load."""

    def __init__(self, root: Path, run_url: str, trainer_id: str, limit: int) -> None:
        self.root = root
        self.run_url = run_url
        self.trainer_id = trainer_id
        self.limit = limit
        self.run_folder = root / folders.run_name(run_url)
        self.trainer_folder = self.run_folder / folders.trainer_name(trainer_id)
        # Acquired once and never released, so only the first thread that fails warns.
        self._warning = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, (self.root, self.run_url, self.trainer_id, self.limit)

    def folder(self, checkpoint_id: str) -> Path:
        """Where this trainer keeps a checkpoint."""
        if not folders.CHECKPOINT_ID.fullmatch(checkpoint_id):
            raise ConfigError(f"{checkpoint_id!r} is no checkpoint id: those are 32 hex digits")
        return self.trainer_folder / checkpoint_id

    def folders_of(self, checkpoint_id: str, *, peers: bool) -> Iterator[Path]:
        """Where a checkpoint may be cached: by this trainer, and with `peers` by the others."""
        if self.is_own():
            yield self.folder(checkpoint_id)
        if peers and folders.is_own_folder(self.run_folder):
            for trainer in folders.subfolders(self.run_folder):
                if trainer != self.trainer_folder:
                    yield trainer / checkpoint_id

    def settle(self, checkpoint_id: str) -> None:
        """After a commit or a load: drop this trainer's other entries, and keep to the limit."""
        if not self.is_own():
            return
        try:
            for folder in folders.entry_folders(self.trainer_folder):
                if folder.name == checkpoint_id:
                    os.utime(folder)
                else:
                    folders.remove_tree(folder)
            # Evict entries larger than the limit first, so that they do not evict the others.
            entries = sorted(folders.scan(self.root), key=lambda entry: entry.nbytes <= self.limit)
            self._evict(entries, self.limit, lambda entry: True)
        except OSError as error:
            log.debug("Could not tidy the cache in %s: %s", self.root, error)

    def discard(self, checkpoint_id: str) -> None:
        """After a failed save: drop what it left."""
        if self.is_own():
            with suppress(OSError):
                folders.remove_tree(self.folder(checkpoint_id))

    def make_room(self, checkpoint_id: str, promised: int, nbytes: int) -> int:
        """Drop old entries until `nbytes` more fit, and return how many bytes are free.

        `promised` is what the caller has begun to write already, which may not be on disk yet.
        """
        folders.make_run(self.run_folder, self.run_url)
        entries = folders.scan(self.root)
        space, mine = folders.space_of(entries), self.folder(checkpoint_id)
        shown = space - folders.space_of([entry for entry in entries if entry.path != mine])
        # Other programs need the disk too, so the cache leaves some of it free.
        disk = shutil.disk_usage(self.root)
        limit = min(self.limit, space + disk.free - min(disk.total // 20, GIB))
        limit -= max(promised - shown, 0)
        return limit - self._evict(
            entries, limit - nbytes, lambda entry: entry.checkpoint_id != checkpoint_id
        )

    def is_own(self) -> bool:
        """Whether this trainer's folder exists, is not a link, and belongs to this user."""
        return all(map(folders.is_own_folder, (self.run_folder, self.trainer_folder)))

    def warn(self, problem: object) -> None:
        """Warn, once, that saves and loads bypass the cache."""
        if self._warning.acquire(blocking=False):
            log.warning(
                "The cache in %s cannot be used: %s. Saves and loads go on without it, and a "
                "restart will download again. Pass another cache_dir, or False for none.",
                self.root,
                problem,
            )

    def _evict(
        self, entries: list[CacheEntry], target: int, may_go: Callable[[CacheEntry], bool]
    ) -> int:
        """Drop entries in order until at most `target` bytes are left. Returns the bytes left."""
        space = folders.space_of(entries)
        for entry in filter(may_go, list(entries)):
            if space <= target:
                break
            with suppress(OSError):
                folders.remove_tree(entry.path)
                entries.remove(entry)
                space = folders.space_of(entries)
                if entry.run != self.run_url:
                    folders.remove_run_if_empty(entry.path.parent.parent)
        return space


def open_cache(
    cache_dir: CacheDir | Literal[False],
    run_url: str,
    trainer_id: str | int,
    config: CheckpointConfig,
) -> Cache | None:
    """The cache of a run and a trainer, or None if it is switched off. It does no I/O."""
    if cache_dir is False or config.cache_size_limit == 0:
        return None
    return Cache(cache_root(cache_dir), run_url, str(trainer_id), config.cache_size_limit)


def cache_entries(cache_dir: CacheDir = None) -> list[CacheEntry]:
    """What the cache holds, the least recently used first."""
    root = cache_root(cache_dir)
    with as_storage_error("list the cache in", root):
        return folders.scan(root)


def clear_cache(cache_dir: CacheDir = None, run: str | None = None) -> list[CacheEntry]:
    """Remove the entries of the run with that URL, or of all runs, and return them."""
    root = cache_root(cache_dir)

    def chosen(url: str) -> bool:
        return run is None or url.rstrip("/") == run.rstrip("/")

    with as_storage_error("clear the cache in", root):
        entries = [entry for entry in folders.scan(root) if chosen(entry.run)]
        for entry in entries:
            folders.remove_tree(entry.path)
        for folder, url in folders.runs(root):
            if chosen(url):
                folders.remove_tree(folder / folders.LOCKS)
                folders.remove_run_if_empty(folder)
    return entries
