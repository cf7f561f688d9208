"""Which key paths a key such as `model/layers.1` or `*/exp_avg` means. Pure, and needs no torch."""

import re
from collections.abc import Collection, Iterable

KeyPath = tuple[str, ...]
"""An object's name, and then keys. Users spell it joined by "/", which a key may contain too."""


def objects_for(key: str, names: Collection[str]) -> list[str]:
    """Those of the objects in which `key` may find something."""
    if key in names:
        return [key]
    literal = key.partition("*")[0]
    return [name for name in names if name.startswith(literal) or literal.startswith(f"{name}/")]


def match(key: str, paths: Collection[KeyPath]) -> dict[KeyPath, int]:
    """The paths that `key` means, each with the number of its parts that the key reaches into.

    A key that spells an object or a path exactly means what lies there, and nothing else. Any other
    is a prefix that ends at a "/" or a ".", in which `*` stands for any text.
    """
    if whole_object := {path: 1 for path in paths if path[0] == key}:
        return whole_object
    if exact := _matching(re.escape(key) + r"\Z", re.escape(key) + r"(/|\Z)", paths):
        return exact
    end = "" if key.endswith(("/", ".")) else r"([/.]|\Z)"
    prefix = ".*".join(map(re.escape, key.split("*"))) + end
    return _matching(prefix, prefix, paths)


def root(key: str, paths: Iterable[KeyPath]) -> KeyPath:
    """The longest path that `key` spells out in full, and that all of `paths` start with."""
    first, *others = paths
    for depth in range(len(first), 0, -1):
        top = first[:depth]
        if f"{key}/".startswith("/".join((*top, ""))) and all(p[:depth] == top for p in others):
            return top
    return ()


def _matching(of_parts: str, of_whole: str, paths: Iterable[KeyPath]) -> dict[KeyPath, int]:
    parts, whole = (re.compile(pattern, re.DOTALL).match for pattern in (of_parts, of_whole))
    found = {}
    for path in paths:
        if whole("/".join(path)):
            depths = (n for n in range(1, len(path) + 1) if parts("/".join(path[:n])))
            if depth := next(depths, 0):
                found[path] = depth
    return found
