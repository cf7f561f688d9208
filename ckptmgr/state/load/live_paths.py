"""Finds the keys that a renamed key path stands for. Only the live objects can tell.

`model/encoder` may be a key of a dict, or the start of a module's keys such as `encoder.weight`.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import nn

from ckptmgr.format.index import MAX_DEPTH
from ckptmgr.state.handler import handler_of
from ckptmgr.state.load.flat_tree import Key, Keys, path_of, text_of
from ckptmgr.state.objects import Objects, as_mapping, as_sequence


class _Place(NamedTuple):
    keys: Keys
    is_container: bool
    #: Whether the last key is the start of dotted keys, as in a module.
    is_dotted: bool


class LivePaths:
    """It asks an object for its state only if a new key path leads into that object."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._places: dict[str, _Place] = {}
        self._held: dict[int, tuple[Any, dict[str, tuple[Key, Any]]]] = {}

    def with_prefix(self, keys: Keys, source: str, target: str) -> Keys:
        """Saved `keys`, with `target` in place of their prefix `source`."""
        depth = next(n for n in range(1, len(keys) + 1) if len(path_of(keys[:n])) >= len(source))
        rest, tail = path_of(keys[:depth])[len(source) :], keys[depth:]
        head, is_container, is_dotted = self._place(target)
        if is_container:
            return (*head, rest[1:], *tail) if rest else (*head, *tail)
        if not rest and tail and is_dotted:
            rest, tail = f".{text_of(tail[0])}", tail[1:]
        return (*head[:-1], text_of(head[-1]) + rest if rest else head[-1], *tail)

    def spelled(self, keys: Keys, path: str) -> Keys:
        """The keys of `path`, which is the new name of saved `keys`. Their common end stays."""
        depth = len(keys)
        while depth > 1 and path.endswith(end := f"/{text_of(keys[depth - 1])}"):
            path, depth = path[: -len(end)], depth - 1
        return (*self._place(path).keys, *keys[depth:])

    def _place(self, path: str) -> _Place:
        if path not in self._places:
            self._places[path] = self._find(path.split("/"))
        return self._places[path]

    def _find(self, parts: list[str]) -> _Place:
        keys: list[Key] = []
        value: Any = self._objects.values
        while True:
            entries, is_module = self._entries(value), self._is_module(value)
            # A key may have a "/" in it.
            known = (n for n in range(len(parts), 0, -1) if "/".join(parts[:n]) in entries)
            count = next(known, len(parts) if is_module else 1)
            text, parts = "/".join(parts[:count]), parts[count:]
            key, value = entries.get(text, (text, None))
            keys.append(key)
            if not parts:
                break
        is_container = isinstance(value, Mapping | list | tuple) or bool(as_mapping(value))
        is_container |= len(keys) == 1 or handler_of(value).family == "object"
        is_dotted = text not in entries and (
            is_module or any(each.startswith(f"{text}.") for each in entries)
        )
        return _Place(tuple(keys), is_container, is_dotted)

    def _is_module(self, value: Any) -> bool:
        return isinstance(value, nn.Module) or isinstance(
            handler_of(value).contents(value), nn.Module
        )

    def _entries(self, value: Any) -> dict[str, tuple[Key, Any]]:
        if id(value) not in self._held:
            state = value
            for _ in range(MAX_DEPTH):
                if (handler := handler_of(state)).family != "object":
                    break
                state = handler.held_state(self._objects, ["state", None], state, True)
            items = as_mapping(state).items() or enumerate(as_sequence(state))
            entries: dict[str, tuple[Key, Any]] = {
                str(key): (key if isinstance(key, str) else (str(key),), item)
                for key, item in items
                if isinstance(key, str) or type(key) is int
            }
            self._held[id(value)] = value, entries
        return self._held[id(value)][1]
