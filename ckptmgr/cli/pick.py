"""--step and --best, which stand in for a checkpoint's number on every command that takes one."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.cli.options import Store
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.storage.catalog.search import Search
    from ckptmgr.storage.run.run import Run

# Lists, also where one checkpoint is meant: a second value must not silently replace the first.
Steps = Annotated[
    list[int] | None,
    Option("--step", metavar="STEP", help="In place of a number: the one saved at this step."),
]
Bests = Annotated[
    list[str] | None,
    Option(
        "--best",
        metavar="METRIC[:max]",
        help="In place of a number: the one with the lowest METRIC, or the highest.",
    ),
]
Numbers = Annotated[list[int] | None, Argument(metavar="[N]...", min=0, help="Checkpoint numbers.")]


def best_by(text: str) -> "Search":
    """METRIC, METRIC:min or METRIC:max. The name itself may hold colons."""
    from ckptmgr.storage.catalog.search import Search

    name, _, mode = text.rpartition(":")
    if name and mode in ("min", "max"):
        return Search(best=name, mode="max" if mode == "max" else "min")
    return Search(best=text)


def searches(steps: Sequence[int] | None, bests: Sequence[str] | None) -> list["Search"]:
    """What the options ask for: each --step, and then each --best."""
    from ckptmgr.storage.catalog.search import Search

    return [*(Search(step=step) for step in steps or ()), *map(best_by, bests or ())]


def find(store: "Store", path: str, search: "Search") -> "Checkpoint | None":
    """The checkpoint that fits, or None if `path` is its own folder, which takes no number."""
    with store.open(path) as run:
        if (own := run.catalog.own_folder()) is None:
            return search.require(run.list(), run.backend.url)
        search.require([run.select(or_folder=True).choose().open()[0]], own.path)
        return None


def one(
    store: "Store",
    path: str,
    number: int | None,
    steps: Sequence[int] | None,
    bests: Sequence[str] | None,
    *,
    required: bool = False,
) -> "int | Checkpoint | None":
    """The checkpoint that a command acts on, to be passed on as its number. None is the newest."""
    asked = searches(steps, bests)
    count = len(asked) + (number is not None)
    if count > 1 or (required and not count):
        raise ConfigError("Name one checkpoint: by its number, by --step or by --best")
    return find(store, path, asked[0]) if asked else number


def several(
    run: "Run",
    numbers: Sequence[int] | None,
    steps: Sequence[int] | None,
    bests: Sequence[str] | None,
) -> list[int]:
    """The numbers of all the checkpoints that are named, of which there must be one at least."""
    asked = searches(steps, bests)
    if not (numbers or asked):
        raise ConfigError("Name a checkpoint: by its number, by --step or by --best")
    listed = run.list() if asked else []
    return [*(numbers or ()), *(each.require(listed, run.backend.url).number for each in asked)]
