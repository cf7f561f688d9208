"""show: the tree of a checkpoint, from its index alone."""

import json
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.cli.describe import as_record, in_words
from ckptmgr.format.tree import TENSORS

if TYPE_CHECKING:
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.pipeline.load.contents import SavedLeaf, SavedTensor

_COLUMNS = (out.Column("", wraps=True), out.Column("", wraps=True), out.Column("", right=True))
_INLINE = 6


def show(
    store: opt.Store,
    path: opt.RunOrFolder,
    number: opt.Number = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    key: opt.Key = None,
    depth: Annotated[
        int | None, Option("--depth", metavar="N", min=1, help="Sum up what lies deeper than this.")
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Show a checkpoint's objects, with dtypes, shapes and sizes.

    It reads no tensor bytes.

    \b
    Examples:
      ckptmgr show runs/a --depth 1
      ckptmgr show runs/a 7 --key model/layers.0
      ckptmgr show runs/a --key '*.bias'
      ckptmgr show s3://bucket/run/checkpoint.7 --json
    """
    from ckptmgr.pipeline.load import key_paths
    from ckptmgr.pipeline.load.checkpoint_reader import contents_of

    with store.read(path, pick.one(store, path, number, steps, bests)) as reader:
        checkpoint, contents = reader.checkpoint, contents_of(reader)
        items = contents.leaves(key)
        bases = {name: contents.base_size(name) for name in dict.fromkeys(i.path[0] for i in items)}
    under = () if key is None else key_paths.root(key, [item.path for item in items])
    top = max(len(under) - 1, 0)
    tree = _Tree(items, None if depth is None else top + depth)
    if as_json:
        out.say_json({"checkpoint": checkpoint, "items": list(tree.records(items))})
        return
    out.table((out.Column(""), out.Column("", wraps=True)), _facts(checkpoint))
    if items:
        out.say()
        out.table(_COLUMNS, tree.rows(items, top, 0))
    for name, count in bases.items():
        if count:
            out.say(f"{name}: the base, {out.counted(count, 'frozen tensor')}, is not stored")


def _facts(checkpoint: "Checkpoint") -> list[list[out.Cell]]:
    created = checkpoint.created.isoformat(" ", "seconds")
    metadata = json.dumps(checkpoint.metadata, ensure_ascii=False) if checkpoint.metadata else ""
    facts = {
        "path": checkpoint.path,
        "id": checkpoint.id,
        "step": "" if checkpoint.step is None else str(checkpoint.step),
        "created": f"{created} ({out.age_text(checkpoint.created)} ago)",
        "size": out.size_text(checkpoint.nbytes),
        "ranks": str(checkpoint.world_size),
        "pinned": "yes" * checkpoint.pinned,
        "metrics": out.metrics_text(checkpoint.metrics),
        "metadata": out.short(metadata, 400),
    }
    return [[out.Styled(name, "bold"), text] for name, text in facts.items() if text]


class _Tree:
    """Key paths longer than `limit` are summed up."""

    def __init__(self, items: Sequence["SavedLeaf"], limit: int | None) -> None:
        self._limit = limit
        self._first: dict[SavedTensor | None, SavedLeaf] = {}
        for item in items:
            self._first.setdefault(item.tensor, item)

    def rows(
        self, items: Sequence["SavedLeaf"], level: int, indent: int
    ) -> Iterator[list[out.Cell]]:
        """The rows of items whose paths are the same above `level`."""
        for name, grouped in groupby(items, lambda item: item.path[level]):
            group, label = list(grouped), "  " * indent + name
            if len(group[0].path) == level + 1:
                yield from ([label, *self._leaf(item)] for item in group)
            elif _is_plain_list(group, level + 1):
                more = f", ... {len(group)} in all" if len(group) > _INLINE else ""
                yield [label, f"[{', '.join(map(in_words, group[:_INLINE]))}{more}]", ""]
            else:
                totals = _totals(group)
                counts = [(totals[f"{noun}s"], noun) for noun in ("tensor", "file", "value")]
                summary = ", ".join(out.counted(*count) for count in counts if count[0])
                size = out.size_text(totals["nbytes"]) if totals["nbytes"] else ""
                yield [out.Styled(label, "bold"), out.Styled(summary, "dim"), size]
                if level + 1 != self._limit:
                    yield from self.rows(group, level + 1, indent + 1)

    def records(self, items: Sequence["SavedLeaf"]) -> Iterator[dict[str, Any]]:
        for path, grouped in groupby(items, lambda item: item.path[: self._limit]):
            group = list(grouped)
            if path != group[0].path:
                yield {"path": path, "kind": "group", **_totals(group)}
                continue
            tie = self._tie(group[0])
            yield {"path": path, **as_record(group[0]), **({"tied_to": tie.path} if tie else {})}

    def _leaf(self, item: "SavedLeaf") -> list[out.Cell]:
        if tie := self._tie(item):
            beside = tie.path[:-1] == item.path[:-1]
            return [f"tied to {tie.path[-1] if beside else tie.key}", ""]
        return [in_words(item), out.size_text(item.nbytes) if item.tensor or item.file else ""]

    def _tie(self, item: "SavedLeaf") -> "SavedLeaf | None":
        first = self._first[item.tensor]
        return first if item.tensor and first is not item else None


def _is_plain_list(group: Sequence["SavedLeaf"], level: int) -> bool:
    return all(
        item.path[level:] == (str(at),) and not (item.tensor or item.file)
        for at, item in enumerate(group)
    )


def _totals(group: Sequence["SavedLeaf"]) -> dict[str, int]:
    """Tied tensors take their bytes once."""
    tensors = sum(item.kind in TENSORS for item in group)
    files = sum(item.file is not None for item in group)
    return {
        "tensors": tensors,
        "files": files,
        "values": len(group) - tensors - files,
        "nbytes": sum({item.tensor or item.path: item.nbytes for item in group}.values()),
    }
