"""The names within a run, and what a listing of them says."""

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ckptmgr.errors import ConfigError
from ckptmgr.format.files import name_problem
from ckptmgr.format.late_metrics import sequence_of
from ckptmgr.format.manifest import MANIFEST, PART
from ckptmgr.storage.backends.base import BrokenLink, Entry

PINNED = "pinned"
CLAIM = "claim.json"
# The heartbeat has its own file. Written over the claim, it could revive a collected one.
ALIVE = "alive"
REMOVE = "remove"
# In a part, until its node has learned that every node has published.
UNCONFIRMED = "unconfirmed"

_MAX_PREFIX = 200
_SHARD = re.compile(r"[^/]*\.\d{5,}\.(safetensors|zshard)", re.DOTALL)
_DATA = re.compile(rf"index(\.\d+)?\.json|{_SHARD.pattern}|files(/.*)?", re.DOTALL)
_SCRATCH = re.compile(r"\.[0-9a-f]{16}\.part")


def is_data(name: str) -> bool:
    """Whether a save gives this name to a file or folder that a manifest leads to."""
    return _DATA.fullmatch(name) is not None


def is_ours(name: str) -> bool:
    """Whether the manager makes files of this name in a checkpoint's folder."""
    if name in (MANIFEST, PART, PINNED, UNCONFIRMED) or sequence_of(name) is not None:
        return True
    return is_data(name) or _SCRATCH.fullmatch(name) is not None


def manifest_among(names: Collection[str]) -> str | None:
    """The name of the manifest among a folder's files: a checkpoint's, or else a part's."""
    return next((name for name in (MANIFEST, PART) if name in names), None)


def is_marker(name: str) -> bool:
    """Whether this file of a `.tmp` folder announces a removal."""
    return name == REMOVE or (name.startswith(f"{REMOVE}.") and "/" not in name)


def has_marker(names: Collection[str]) -> bool:
    return any(map(is_marker, names))


def number_in_name(url: str) -> int | None:
    """The number that a folder's name ends in, as in `checkpoint.7`."""
    match = re.search(r"[^/]\.(0|[1-9][0-9]*)\Z", url)
    return int(match[1]) if match else None


@dataclass(frozen=True)
class Names:
    """One listing of a run: the numbers of its final folders and of its `.tmp` folders."""

    finals: frozenset[int] = frozenset()
    tmps: frozenset[int] = frozenset()
    #: The highest number in any name, or -1. A file with such a name takes its number too.
    top: int = -1
    #: The listed folder is a checkpoint's own folder, not a run.
    is_checkpoint: bool = False
    has_clock: bool = False
    #: Those of `finals` that are links which lead nowhere, each with its target.
    broken_links: frozenset[tuple[int, str]] = frozenset()


class RunLayout:
    """The names of the run that uses `prefix`."""

    def __init__(self, prefix: str) -> None:
        if (
            not isinstance(prefix, str)
            or "/" in prefix
            or name_problem(prefix)
            or len(prefix.encode()) > _MAX_PREFIX
        ):
            raise ConfigError(
                f"The prefix must be a plain name of 1 to {_MAX_PREFIX} bytes, with no slash and "
                f"no control character, not {prefix!r}. Put folders in the path"
            )
        self.prefix = prefix
        self.clock = f"{prefix}.clock.tmp"
        self._pattern = re.compile(rf"{re.escape(prefix)}\.(0|[1-9][0-9]*)(\.tmp)?")

    def final(self, number: int) -> str:
        return f"{self.prefix}.{number}"

    def tmp(self, number: int) -> str:
        return f"{self.prefix}.{number}.tmp"

    def parse(self, entries: Iterable[Entry]) -> Names:
        finals, tmps, others, top = set[int](), set[int](), set[str](), -1
        links = set[tuple[int, str]]()
        for entry in entries:
            match = self._pattern.fullmatch(entry.name)
            if match is None:
                others.add(entry.name)
                continue
            top = max(top, int(match[1]))
            if entry.is_folder:
                (tmps if match[2] else finals).add(int(match[1]))
            elif isinstance(entry, BrokenLink) and not match[2]:
                finals.add(int(match[1]))
                links.add((int(match[1]), entry.target))
        is_checkpoint = top < 0 and _looks_like_checkpoint(others)
        has_clock = self.clock in others
        return Names(
            frozenset(finals), frozenset(tmps), top, is_checkpoint, has_clock, frozenset(links)
        )


def _looks_like_checkpoint(names: Collection[str]) -> bool:
    # One such name may be the user's own file. Two of the three also match a damaged checkpoint.
    shards = any(map(_SHARD.fullmatch, names))
    return bool(manifest_among(names)) + ("index.json" in names) + shards >= 2
