"""diff: which tensors and values changed between two checkpoints."""

import json
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.cli.describe import as_record, in_words
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.cli.compare import Change
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.pipeline.load.contents import Contents, SavedLeaf
    from ckptmgr.storage.catalog.search import Search

    _Side = int | Search | None

_MARKS = {
    "changed": out.Styled("~", "yellow"),
    "added": out.Styled("+", "green"),
    "removed": out.Styled("-", "red"),
}
_COLUMNS = (out.Column(""), out.Column("", wraps=True), out.Column("", wraps=True))
_NUMBER_COLUMNS = (
    out.Column(""),
    out.Column("tensor", wraps=True),
    out.Column("changed", right=True),
    out.Column("max diff", right=True),
    out.Column("relative", right=True),
)


def diff(
    store: opt.Store,
    path: opt.RunOrFolder,
    rest: Annotated[
        list[str] | None,
        Argument(
            metavar="[A] [OTHER] [B]",
            help="Two numbers in RUN; or another run, and a number after either run. "
            "By default the newest.",
        ),
    ] = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    stats: Annotated[
        bool, Option("--stats", help="Also by how much, and where NaN or inf appeared.")
    ] = False,
    key: opt.Key = None,
    as_json: opt.Json = False,
    other_storage: Annotated[
        list[str] | None,
        Option("--other-option", metavar="KEY=VALUE", help="Like -o, for OTHER alone."),
    ] = None,
) -> None:
    """Show which tensors and values changed from A to B.

    Tensors are compared whole and bit by bit, however many ranks saved them. A difference is no
    failure: the exit status is 0. --step, and then --best, fill in A and B. One of them alone
    holds for each run that has no number.

    \b
    Examples:
      ckptmgr diff runs/a 6 7
      ckptmgr diff runs/a 6 7 --stats --key model
      ckptmgr diff runs/a --step 600 --step 700
      ckptmgr diff runs/a runs/b --best loss
      ckptmgr diff runs/a 7 s3://bucket/b 3
    """
    from ckptmgr.pipeline.load.checkpoint_reader import contents_of
    from ckptmgr.storage.io.progress import Progress

    asked = pick.searches(steps, bests)
    first_side, other, second_side = _sides(rest or [], asked)
    if other is None and other_storage:
        raise ConfigError("--other-option is for another run, and none is named")
    other_store = replace(store, storage=[*(store.storage or ()), *(other_storage or ())])
    a, b = _chosen(store, path, first_side), _chosen(other_store, other or path, second_side)
    # Each side's reads get a quarter of the budget, and the comparison takes the rest.
    with store.read(path, a, 4) as one, other_store.read(other or path, b, 4) as two:
        from ckptmgr.cli.compare import Comparison  # Late, since it imports torch.

        old, new = contents_of(one), contents_of(two)
        items = _leaves(old, new, key)
        budget, progress = opt.settings(store.config).memory_budget, Progress(out.shows_bars())
        changes = Comparison(old.saved, new.saved, budget, stats, progress).changes(*items)
    first, second = one.checkpoint, two.checkpoint
    same = len(items[1]) - sum(change.b is not None for change in changes)
    if as_json:
        records = [_record(change) for change in changes]
        out.say_json({"a": first, "b": second, "changes": records, "unchanged": same})
    else:
        _print(_labels(first, second, other is not None), changes, same)


def _chosen(store: opt.Store, path: str, side: "_Side") -> "int | Checkpoint | None":
    return side if side is None or isinstance(side, int) else pick.find(store, path, side)


def _sides(words: list[str], asked: list["Search"]) -> tuple["_Side", str | None, "_Side"]:
    """A, OTHER and B."""
    left = list(words)
    a = int(left.pop(0)) if left and left[0].isdecimal() else None
    other = left.pop(0) if left and not left[0].isdecimal() else None
    b = int(left.pop(0)) if left and left[0].isdecimal() else None
    blanks = [a, b].count(None)
    searches = asked * blanks if other and len(asked) == 1 and blanks else list(asked)
    if left or (len(searches) != blanks and (asked or not other)):
        raise ConfigError(
            "Name two checkpoints: RUN A B, or RUN [A] OTHER [B], where A and B are numbers, "
            "or are left out for --step or --best"
        )
    sides = [searches.pop(0) if side is None and searches else side for side in (a, b)]
    return sides[0], other, sides[1]


def _leaves(old: "Contents", new: "Contents", key: str | None) -> list[list["SavedLeaf"]]:
    """What `key` means in both together, since it may lead nowhere in one."""
    from ckptmgr.pipeline.load import key_paths

    sides = [[leaf for v in side.candidates(key) for leaf in v.leaves] for side in (old, new)]
    if key is None:
        return sides
    if not (chosen := key_paths.match(key, {leaf.path for side in sides for leaf in side})):
        raise new.nothing_under(key)
    return [[leaf for leaf in side if leaf.path in chosen] for side in sides]


def _print(labels: list[list[out.Cell]], changes: list["Change"], same: int) -> None:
    out.table((out.Column(""), out.Column("", wraps=True)), labels)
    measured = [(change, stats) for change in changes if (stats := _stats(change))]
    compared = [(change, stats) for change, stats in measured if "changed" in stats]
    # A tensor with a row of numbers needs no other, unless its dtype changed too.
    told = {id(c) for c, _ in compared if c.a and in_words(c.a) == in_words(c.item)}
    if rest := [change for change in changes if id(change) not in told]:
        out.say()
        out.table(_COLUMNS, [[_MARKS[c.kind], c.item.key, _in_words(c)] for c in rest])
    if compared:
        out.say()
        out.table(_NUMBER_COLUMNS, [_number_row(change, stats) for change, stats in compared])
    if odd := [(change, stats) for change, stats in measured if stats["first_new"] is not None]:
        out.say()
        alarm = out.Styled("!", "bold red")
        out.table(_COLUMNS, [[alarm, change.item.key, _odd_text(stats)] for change, stats in odd])
    counts = [f"{sum(c.kind == kind for c in changes)} {kind}" for kind in _MARKS]
    out.say()
    out.say(f"{', '.join(counts)}, {same} the same")


def _labels(a: "Checkpoint", b: "Checkpoint", with_paths: bool) -> list[list[out.Cell]]:
    def labels(checkpoint: "Checkpoint") -> dict[str, str]:
        found = {"checkpoint": checkpoint.number, "step": checkpoint.step}
        texts = {name: str(value) for name, value in found.items() if value is not None}
        texts["ranks"] = str(checkpoint.world_size)
        texts |= {f"metrics/{name}": f"{value:.7g}" for name, value in checkpoint.metrics.items()}
        for name, value in checkpoint.metadata.items():
            texts[f"metadata/{name}"] = json.dumps(value, ensure_ascii=False)
        return texts

    old, new = labels(a), labels(b)
    paths: list[list[out.Cell]] = [[out.Styled("path", "bold"), f"{a.path} -> {b.path}"]]
    return paths * with_paths + [
        [
            out.Styled(out.short(name, 40), "bold"),
            " -> ".join(out.short(side.get(name, "none"), 60) for side in (old, new)),
        ]
        for name in old | new
        if name == "checkpoint" or old.get(name) != new.get(name)
    ]


def _in_words(change: "Change") -> str:
    words = [in_words(item) for item in (change.a, change.b) if item]
    return " -> ".join(dict.fromkeys(words))


def _number_row(change: "Change", stats: dict[str, Any]) -> list[out.Cell]:
    share = stats["changed"] / max(stats["elements"], 1)
    percent = "<0.1%" if 0 < share < 0.001 else f"{100 * share:.1f}%"
    relative = "-" if stats["relative"] is None else f"{stats['relative']:.3g}"
    return [_MARKS["changed"], change.item.key, percent, f"{stats['max_abs']:.3g}", relative]


def _odd_text(stats: dict[str, Any]) -> out.Styled:
    counts = [(name, stats[name.lower()]) for name in ("NaN", "inf")]
    found = ", ".join(f"{name} {n['a']} -> {n['b']}" for name, n in counts if n["a"] or n["b"])
    return out.Styled(f"{found}, first at {stats['first_new']}", "red")


def _record(change: "Change") -> dict[str, Any]:
    record = {"path": change.item.path, "change": change.kind}
    sides = {"a": change.a and as_record(change.a), "b": change.b and as_record(change.b)}
    stats = _stats(change)
    return record | sides | ({"stats": stats} if stats else {})


def _stats(change: "Change") -> dict[str, Any]:
    if change.pair is None or (numbers := change.pair.numbers) is None:
        return {}
    stats: dict[str, Any] = {"elements": numbers.count}
    if change.pair.a is not None:
        relative = numbers.norm_of_change / numbers.norm_of_a if numbers.norm_of_a else None
        stats |= {"changed": numbers.changed, "max_abs": numbers.max_abs, "relative": relative}
    first = numbers.first_new
    return stats | {
        "nan": dict(zip("ab", numbers.nan, strict=True)),
        "inf": dict(zip("ab", numbers.inf, strict=True)),
        "first_new": None if first is None else _index(first, change.item),
    }


def _index(position: int, item: "SavedLeaf") -> list[int]:
    index: list[int] = []
    for size in reversed(as_record(item)["shape"]):
        position, within = divmod(position, size or 1)
        index.insert(0, within)
    return index
