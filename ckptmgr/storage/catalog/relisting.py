"""Lists a long run on a local disk again, and looks only at the names that have changed."""

import os
from dataclasses import replace
from pathlib import Path

from ckptmgr.storage.backends.base import Backend, BrokenLink, Entry
from ckptmgr.storage.backends.disk import DiskBackend
from ckptmgr.storage.catalog.names import Names, RunLayout

# A shorter run costs little to list in full.
_LONG = 64
# One listing in so many is a full one, which also sees a folder that a file has replaced.
_FULL_EVERY = 64


class Relisting:
    """Every name is read from the disk each time. Only that a known name is a folder is not."""

    def __init__(self, backend: Backend, layout: RunLayout) -> None:
        # A subclass may have its own idea of a listing.
        self._root = backend.local_path if type(backend) is DiskBackend else None
        self._layout = layout
        #: The numbers of a listing's final folders and their names, replaced together.
        self._known: tuple[frozenset[int], frozenset[str]] = frozenset(), frozenset()
        self._count = 0

    def after(self, last: Names | None) -> Names | None:
        """The run as it is now, or None if that takes a full listing."""
        if self._root is None or last is None or not self._applies(last):
            return None
        self._count += 1
        if not self._count % _FULL_EVERY:
            return None
        finals, folders = self._known
        if finals is not last.finals:
            finals, folders = last.finals, frozenset(map(self._layout.final, last.finals))
        try:
            listed = set(os.listdir(self._root))
            news = self._layout.parse(_entry(self._root, name) for name in listed - folders)
        except OSError:
            return None
        if gone := folders - listed:
            finals -= self._layout.parse(Entry(name, is_folder=True) for name in gone).finals
            folders -= gone
        if not finals:
            return None
        finals |= news.finals
        self._known = finals, folders.union(map(self._layout.final, news.finals))
        return replace(news, finals=finals, top=max(news.top, max(finals)), is_checkpoint=False)

    def likely_top(self, last: Names | None) -> int | None:
        """The highest number, if a few names suggest that nothing was added since. Only a guess."""
        if self._root is None or last is None or not self._applies(last):
            return None
        top = last.top
        names = self._layout.final(top), self._layout.final(top + 1), self._layout.tmp(top + 1)
        there = [os.path.lexists(self._root / name) for name in names]
        return top if there == [True, False, False] else None

    def _applies(self, last: Names) -> bool:
        return len(last.finals) > _LONG and not last.broken_links


def _entry(root: Path, name: str) -> Entry:
    path = os.path.join(root, name)
    if os.path.islink(path) and not os.path.exists(path):
        return BrokenLink(name, target=os.readlink(path))
    # One that has gone meanwhile counts as a folder: renamed, it would be missed under both names.
    return Entry(name, is_folder=os.path.isdir(path) or not os.path.lexists(path))
