"""Applies the `rename` of a restore to the saved trees, before they meet the live objects.

Nodes keep the names of their tensors, so the rest of the load path reads as it always does.
"""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ckptmgr.errors import ConfigError, listed
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.state.load.flat_tree import Item, Keys, build, flatten, path_of, text_of
from ckptmgr.state.load.live_paths import LivePaths
from ckptmgr.state.load.rename_rules import RenameRules, prefixes
from ckptmgr.state.objects import Objects

logger = logging.getLogger(__name__)

_MEMBERS = (("params",), ("param_names",))


class Renaming:
    """One rank's renaming of one checkpoint. Call `apply` first, and `unmatched` after the walk."""

    def __init__(self, rules: RenameRules, objects: Objects, checkpoint: str) -> None:
        self._rules, self._objects, self._checkpoint = rules, objects, checkpoint
        self._live = LivePaths(objects)
        self._matched: set[str] = set()
        #: Whether a key of a module or a dict has another name.
        self.has_moved_keys = False
        #: By its saved name, the live name of each parameter that has moved, or None.
        self._parameters: dict[str, str | None] = {}
        #: By the live key path of an optimizer, the saved key paths within it that are left alone.
        self._kept_in: dict[str, set[Keys]] = {}
        #: The live key paths that get a saved value, and those of containers that get none.
        self._filled: set[str] = set()
        self._emptied: set[str] = set()
        #: For the state of an optimizer that is keyed by its parameters' keys: their modules.
        self._keyed_states: dict[str, set[str]] = {}

    def apply(self, trees: dict[str, Node]) -> dict[str, Node]:
        """The checked `trees` of all objects, by their names, as the live objects name them."""
        items = [each for name, node in trees.items() for each in flatten(Item((name,), (), node))]
        moves = [(self._new_keys(item), item) for item in items]
        self._check_sources(items)
        if self._rules.function is not None:
            self._warn_of_dropped(moves)
        self._note_parameters(moves)
        moves = self._follow_in_plain_optimizers(moves)
        placed = self._settle(moves)
        if moves and not placed:
            raise ConfigError(f"rename leaves nothing of {self._checkpoint} to restore.")
        self.has_moved_keys = any(k[1:] and k[-1] != item.keys[-1] for k, item in placed.items())
        self._filled = {path_of(keys) for keys, item in placed.items() if not _is_empty(item.node)}
        self._emptied = _containers(item.keys for keys, item in moves if keys is None)
        self._emptied -= _containers([*placed, *(item.keys for item in placed.values())])
        # What is left alone within an object that has moved lies under the object's new name.
        homes = {path_of(item.keys[:-1]): path_of(keys[:-1]) for keys, item in placed.items()}
        for parent, _, key in [path.rpartition("/") for path in self._emptied]:
            if parent and homes.get(parent, parent) != parent:
                self._emptied.add(f"{homes[parent]}/{key}")
        return build(placed.items(), self.leaves_alone)

    def leaves_alone(self, path: str) -> bool:
        """Whether the live value at `path`, for which nothing was saved, is meant to stay."""
        parts = path.split("/")
        if any("/".join(parts[:n]) in self._filled for n in range(1, len(parts) + 1)):
            return False
        state, _, key = path.rpartition("/")
        if any(self.leaves_alone(f"{at}/{key}") for at in self._keyed_states.get(state, ())):
            return True
        if (source := self._rules.leaves_alone(path)) is not None:
            self._matched.add(source)
        return source is not None or path in self._emptied

    def reaches_into(self, path: str) -> bool:
        """Whether a part of the live object at `path` may be left alone, and must be asked for."""
        sources = (source for source, target in self._rules.table.items() if target is None)
        return any(each.startswith(f"{path}/") for each in (*self._emptied, *sources))

    def parameter(self, name: str) -> str | None:
        """The live name of an optimizer's saved parameter, or None if it is left alone."""
        # A module within a `PerRank` moves as a whole.
        for prefix in prefixes(name):
            if prefix in self._parameters and name[len(prefix) :][:1] != ".":
                new = self._parameters[prefix]
                return new and new + name[len(prefix) :]
        return name

    def kept_in(self, path: str) -> set[Keys]:
        """What is left alone within the optimizer at the live `path`, by its saved keys."""
        return self._kept_in.get(path, set())

    def unmatched(self) -> list[str]:
        """The prefixes in `rename` that lead to nothing on this rank."""
        table, names = self._rules.table, self._objects.values
        found = [source for source in table if source not in self._matched]
        targets = (target for target in table.values() if target is not None)
        return found + [t for t in targets if not any(f"{t}/".startswith(f"{n}/") for n in names)]

    def _new_keys(self, item: Item) -> Keys | None:
        if not item.is_base and tree.tag_of(item.node) == "optimizer":
            return self._move_optimizer(item)
        return self._move(item.keys)

    def _move(self, keys: Keys) -> Keys | None:
        path = path_of(keys)
        self._matched.update(self._rules.sources_in(path))
        move = self._rules.move(path)
        if move is None or move.target == move.source:
            return keys
        if move.target is None:
            return None
        if self._rules.function is not None:
            return self._live.spelled(keys, move.target)
        return self._live.with_prefix(keys, move.source, move.target)

    def _move_optimizer(self, item: Item) -> Keys | None:
        """An optimizer moves as a whole. Its options and a parameter's state can be left alone."""
        top, kept, homes = path_of(item.keys), set[Keys](), set[str]()
        for inner, _ in tree.children(item.node):
            path, end = f"{top}/{path_of(inner)}", f"/{path_of(inner)}"
            self._matched.update(self._rules.sources_in(path))
            source, target = self._rules.move(path) or (path, path)
            new = target and target + path[len(source) :]
            if new is None:
                kept.add(inner)
            elif new.endswith(end):
                homes.add(new.removesuffix(end))
            elif self._rules.function is None or inner[0] != "state":
                homes.update(("", top))
        if not homes:
            return None
        if len(homes) > 1 or any(len(inner) == 1 for inner in kept):
            raise ConfigError(
                f"rename changes a part of the optimizer {top!r}. Its state follows its "
                "parameters, so rename those, in their module."
            )
        keys = self._live.spelled(item.keys, homes.pop())
        self._kept_in[path_of(keys)] = kept
        return item.keys if path_of(keys) == top else keys

    def _check_sources(self, items: list[Item]) -> None:
        """A prefix that is left alone may yet match a live key, perhaps on another rank."""
        for source, target in self._rules.table.items():
            if target is not None and source not in self._matched:
                paths = [path_of(item.keys) for item in items]
                near = [path for path in paths if path.split("/")[0] == source.split("/")[0]]
                raise ConfigError(
                    f"rename has {source!r}, which matches nothing in {self._checkpoint}. A prefix "
                    "starts with an object's name, and ends before a '/' or a '.'. It has "
                    f"{listed(near or paths, 4)}."
                )

    def _warn_of_dropped(self, moves: list[tuple[Keys | None, Item]]) -> None:
        """A function also gives None by accident, as `dict.get` does, or one without a `return`."""
        dropped = [path_of(item.keys) for keys, item in moves if keys is None]
        dropped += sorted(
            f"{p}/{path_of(keys)}" for p, own in self._kept_in.items() for keys in own
        )
        if dropped:
            logger.warning(
                "rename gave None for %s of %s, so they are not restored. For a value that keeps "
                "its name, it must return the key path",
                listed(dropped, 4),
                self._checkpoint,
            )

    def _note_parameters(self, moves: list[tuple[Keys | None, Item]]) -> None:
        # An optimizer knows a tied parameter by its first name, which may be the one left alone.
        ties = {_tie(item): keys for keys, item in reversed(moves) if keys and _tie(item)}
        for keys, item in moves:
            if keys != item.keys:
                new = keys or ties.get(_tie(item))
                self._parameters[_parameter_name(item.keys)] = _parameter_name(new) if new else None

    def _follow_in_plain_optimizers(
        self, moves: list[tuple[Keys | None, Item]]
    ) -> list[tuple[Keys | None, Item]]:
        """`get_optimizer_state_dict` names a parameter by its key alone, without its module."""
        depths = [_optimizer_depth(item) for _, item in moves]
        new_key: dict[Any, set[str | None]] = {}
        homes: dict[Any, set[str]] = {}
        for (keys, item), depth in zip(moves, depths, strict=True):
            if not depth and not item.is_base and tree.tag_of(item.node) in tree.TENSORS:
                new_key.setdefault(item.keys[-1], set()).add(text_of(keys[-1]) if keys else None)
                homes.setdefault(item.keys[-1], set()).add(path_of((keys or item.keys)[:-1]))

        def follow(key: Any) -> Any:
            found = new_key.get(key, {key}) if type(key) is str else {key}
            if len(named := found - {None}) > 1:
                raise ConfigError(
                    f"rename gives the key {key!r} several names, so an optimizer that knows its "
                    "parameter by that key cannot follow. Rename it alike in each object."
                )
            return next(iter(named), None)

        result = []
        for (keys, item), depth in zip(moves, depths, strict=True):
            inner = item.keys[depth:] if depth and keys else ()
            if keys and inner[:1] == ("state",) and len(inner) > 2 and inner[1] in new_key:
                at = len(keys) - len(inner) + 1
                self._keyed_states.setdefault(path_of(keys[:at]), set()).update(homes[inner[1]])
                if keys[at:] == inner[1:]:
                    key = follow(inner[1])
                    keys = key and (*keys[:at], key, *keys[at + 1 :])
            elif inner[-1:] in _MEMBERS and tree.tag_of(item.node) == "list":
                item = replace(item, node=["list", [follow(k) or k for k in item.node[1]]])
            result.append((keys, item))
        return result

    def _settle(self, moves: list[tuple[Keys | None, Item]]) -> dict[Keys, Item]:
        """Where a renamed value meets one that was saved under that name, the renamed one wins."""
        moved: dict[Keys, Item] = {}
        for keys, item in moves:
            if keys and keys != item.keys and moved.setdefault(keys, item) is not item:
                raise ConfigError(
                    f"rename maps both {path_of(moved[keys].keys)!r} and {path_of(item.keys)!r} "
                    f"to {path_of(keys)!r}. Map one of them to None."
                )
        return {
            keys: item
            for keys, item in moves
            if keys and (keys != item.keys or not (keys in moved or self._is_displaced(keys)))
        }

    def _is_displaced(self, keys: Keys) -> bool:
        path = path_of(keys)
        return self._rules.is_displaced(path) and self._rules.move(path) is None


def _containers(paths: Iterable[Keys]) -> set[str]:
    return {path_of(keys[:n]) for keys in paths for n in range(1, len(keys) + 1)}


def _is_empty(node: Node) -> bool:
    inner = node[1] if tree.tag_of(node) == "state" else node
    return tree.tag_of(inner) in tree.MAPPINGS and not inner[1]


def _tie(item: Item) -> tuple[Any, ...]:
    is_tensor = not item.is_base and tree.tag_of(item.node) == "tensor"
    return (item.keys[:-1], item.node[1]) if is_tensor else ()


def _parameter_name(keys: Keys) -> str:
    return "/".join([*(tree.escape(text_of(key)) for key in keys[:-1]), text_of(keys[-1])])


def _optimizer_depth(item: Item) -> int:
    """How many keys lead to the state dict of an optimizer above `item`, or 0 if there is none."""
    found = (
        depth for depth, branch in enumerate(item.branches, 1) if is_optimizer_state(branch.node)
    )
    return next(found, 0)


def is_optimizer_state(node: Node) -> bool:
    """Whether a tagged node is a mapping of the form of an optimizer's state dict."""
    entries = node[1] if node[0] in tree.MAPPINGS else None
    return type(entries) is dict and "state" in entries and "param_groups" in entries
