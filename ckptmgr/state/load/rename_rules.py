"""What the `rename` of a restore says about one key path. Pure, and knows nothing of trees."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

from ckptmgr.errors import ConfigError

Rename = Mapping[str, str | None] | Callable[[str], str | None]

_SEPARATORS = re.compile("[/.]")


class Move(NamedTuple):
    """The prefix `source` of a saved key path becomes `target`. None leaves the value alone."""

    source: str
    target: str | None


class RenameRules:
    """A checked `rename`. `table` is empty if it is a function."""

    def __init__(self, rename: Rename) -> None:
        self.function = None if isinstance(rename, Mapping) else rename
        self.table = _table(rename) if isinstance(rename, Mapping) else {}
        if self.function is not None and not callable(self.function):
            raise ConfigError(
                "rename must be a function, or a mapping from saved key paths to live ones such as "
                f"{{'model/encoder': 'model/backbone'}}, not {rename!r}."
            )
        self._displacing = {
            target
            for source, target in self.table.items()
            if target is not None and target not in prefixes(source)
        }
        # By live prefix, whether it is left alone. A renamed prefix may change its separator.
        alone = [source for source, target in self.table.items() if target is None]
        self._live = {_dotted(self._live_name(source)): source for source in alone}
        self._live |= {_dotted(source): source for source in alone}

    def move(self, path: str) -> Move | None:
        """What becomes of a saved key path, or None if no rule names it."""
        if self.function is None:
            source = next((each for each in prefixes(path) if each in self.table), None)
            return None if source is None else Move(source, self.table[source])
        target = self.function(path)
        if not (target is None or (isinstance(target, str) and target)):
            raise ConfigError(f"rename gave {target!r} for {path!r}. Return a key path, or None.")
        return None if target == path else Move(path, target)

    def sources_in(self, path: str) -> Iterable[str]:
        """The entries of the table that match a saved key path, whether they apply or not."""
        return self.table.keys() & prefixes(path)

    def is_displaced(self, path: str) -> bool:
        """Whether something else is renamed to this place, as `model` is by `{"ema": "model"}`."""
        return not self._displacing.isdisjoint(prefixes(path))

    def leaves_alone(self, path: str) -> str | None:
        """The entry by which a live key path is left alone, or None. A function's is the path."""
        if self.function is not None:
            return path if self.function(path) is None else None
        targets = {_dotted(target) for target in self.table.values() if target is not None}
        for prefix in prefixes(_dotted(path)):
            if prefix in targets:
                return None
            if prefix in self._live:
                return self._live[prefix]
        return None

    def _live_name(self, source: str) -> str:
        for prefix in prefixes(source):
            if (target := self.table.get(prefix)) is not None:
                return target + source[len(prefix) :]
        return source


def prefixes(path: str) -> Iterator[str]:
    """A key path, and then its beginnings that end before a "/" or a ".", the longest first."""
    yield path
    for found in reversed(list(_SEPARATORS.finditer(path))):
        yield path[: found.start()]


def _dotted(path: str) -> str:
    return path.replace("/", ".")


def _table(rename: Mapping[str, str | None]) -> dict[str, str | None]:
    table: dict[str, str | None] = {}
    for given, target in rename.items():
        source = _prefix(given)
        if source in table:
            raise ConfigError(f"rename has the prefix {source!r} twice. Keep one.")
        table[source] = None if target is None else _prefix(target)
    return table


def _prefix(given: object) -> str:
    if not isinstance(given, str) or not given.rstrip("/."):
        raise ConfigError(
            f"rename has {given!r}, which is no key path. A key path starts with the name of an "
            "object, as 'model/encoder' does."
        )
    return given.rstrip("/.")
