"""The cache's folders: their names, what they hold, and their removal.

A run's folder counts as the cache's only if it holds the marker, and an entry only if it is a real
folder named by a checkpoint id. Nothing else is ever counted or removed, and no link is followed.
"""

import hashlib
import json
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from urllib.parse import quote, unquote

MARKER = ".ckptmgr-run.json"
LOCKS = ".locks"
CHECKPOINT_ID = re.compile(r"[0-9a-f]{32}")
_RUN_NAME = re.compile(r"[A-Za-z0-9_-]*-[0-9a-f]{16}")


@dataclass(frozen=True, kw_only=True)
class CacheEntry:
    """What one trainer holds of one checkpoint. `nbytes` is the space that it takes on disk."""

    run: str
    trainer_id: str
    checkpoint_id: str
    nbytes: int
    last_use: datetime
    path: Path
    # Bytes by inode: a file that entries share takes its space once.
    inodes: dict[int, int] = field(repr=False, compare=False)


def run_name(url: str) -> str:
    """The name of a run's folder: a readable part of the URL, then its hash."""
    readable = re.sub(r"[^A-Za-z0-9_]+", "-", url)[-48:].strip("-")
    return f"{readable}-{_digest(url)}"


def trainer_name(trainer_id: str) -> str:
    """The name of a trainer's folder. It has no slash and no dot, and is never empty."""
    name = quote(trainer_id, safe="", errors="backslashreplace").replace(".", "%2E") or "%"
    return name if len(name) <= 200 else f"{name[:180]}-{_digest(trainer_id)}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def is_own_folder(path: Path) -> bool:
    """Whether `path` is a folder that this user owns, and not a link."""
    try:
        return _is_own(path.lstat())
    except OSError:
        return False


def make_private(path: Path) -> None:
    """Make a folder that only this user can enter, or accept one that is this user's."""
    try:
        path.mkdir(mode=0o700)
    except FileExistsError:
        if not _is_own(path.lstat()):
            raise PermissionError(f"{path} is not a folder of this user's") from None


def _is_own(found: os.stat_result) -> bool:
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid()


def make_run(folder: Path, url: str) -> None:
    """Make a run's folder with its marker, and the cache's own folder above it."""
    folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    make_private(folder)
    if _url_in(folder) != url:
        draft = folder / f"{MARKER}.{os.getpid()}.{threading.get_ident()}"
        try:
            draft.touch(mode=0o600)
            draft.write_text(json.dumps({"url": url}))
            draft.replace(folder / MARKER)
        finally:
            draft.unlink(missing_ok=True)


def _url_in(folder: Path) -> str | None:
    try:
        url = json.loads((folder / MARKER).read_bytes())["url"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    return url if isinstance(url, str) and run_name(url) == folder.name else None


def subfolders(folder: Path) -> list[Path]:
    """The real folders in `folder`; none if it is gone or closed to this user."""
    try:
        with os.scandir(folder) as found:
            return sorted(Path(each.path) for each in found if each.is_dir(follow_symlinks=False))
    except OSError:
        return []


def runs(root: Path) -> Iterator[tuple[Path, str]]:
    """The folder and the URL of each run in the cache."""
    for folder in subfolders(root):
        if _RUN_NAME.fullmatch(folder.name) and (url := _url_in(folder)) is not None:
            yield folder, url


def entry_folders(trainer: Path) -> list[Path]:
    """The entries in a trainer's folder."""
    return [folder for folder in subfolders(trainer) if CHECKPOINT_ID.fullmatch(folder.name)]


def scan(root: Path) -> list[CacheEntry]:
    """Every entry in the cache, the least recently used first."""
    entries = []
    for run, url in runs(root):
        for trainer in subfolders(run):
            for folder in entry_folders(trainer):
                with suppress(FileNotFoundError):  # Another process has removed it.
                    entries.append(_measure(folder, url))
    return sorted(entries, key=lambda entry: entry.last_use)


def _measure(folder: Path, url: str) -> CacheEntry:
    inodes = {}
    for parent, _, names in os.walk(folder):
        for name in names:
            with suppress(OSError):
                found = os.lstat(os.path.join(parent, name))
                inodes[found.st_ino] = min(found.st_size, found.st_blocks * 512)
    return CacheEntry(
        run=url,
        trainer_id=unquote(folder.parent.name),
        checkpoint_id=folder.name,
        nbytes=sum(inodes.values()),
        last_use=datetime.fromtimestamp(folder.stat().st_mtime, timezone.utc),
        path=folder,
        inodes=inodes,
    )


def space_of(entries: list[CacheEntry]) -> int:
    """The bytes that the entries take together."""
    return sum({inode: size for entry in entries for inode, size in entry.inodes.items()}.values())


def remove_tree(folder: Path) -> None:
    """Remove a folder of the cache's, which another process may be removing too."""
    shutil.rmtree(folder, ignore_errors=True)
    if is_own_folder(folder):
        # Either a file came in meanwhile, or there is an error that the caller should see.
        with suppress(FileNotFoundError):
            shutil.rmtree(folder)


def remove_run_if_empty(folder: Path) -> None:
    """Remove a run's folder, unless an entry or another file is left in it."""
    with suppress(OSError):
        for child in subfolders(folder):
            with suppress(OSError):
                child.rmdir()
        if os.listdir(folder) == [MARKER]:
            (folder / MARKER).unlink()
            folder.rmdir()
