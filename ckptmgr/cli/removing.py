"""prune, rm, gc, pin and unpin."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.cli.tables import amount_of, list_checkpoints, list_entries
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.retention import Rule
    from ckptmgr.storage.catalog.catalog import CatalogEntry
    from ckptmgr.storage.run.run import Run

_BEST = re.compile(r"(.*?)(?::(\d{1,18}))?(?::(min|max))?", re.DOTALL)
_UNSCORED = re.compile(r"(.*?)(?::(\d{1,18}))?", re.DOTALL)


def prune(
    store: opt.Store,
    path: opt.RunPath,
    last: Annotated[
        int | None, Option("--keep-last", metavar="N", min=1, help="Keep the N newest.")
    ] = None,
    best: Annotated[
        list[str] | None,
        Option(
            "--keep-best",
            metavar="METRIC[:N][:max]",
            help="Keep the N with the lowest METRIC, or the highest; repeatable.",
        ),
    ] = None,
    unscored: Annotated[
        list[str] | None,
        Option(
            "--keep-unscored",
            metavar="METRIC[:N]",
            help="Keep those that lack METRIC, or the N newest of them; repeatable.",
        ),
    ] = None,
    every: Annotated[
        int | None,
        Option("--keep-every", metavar="STEPS", min=1, help="Keep one for each multiple of STEPS."),
    ] = None,
    interval: Annotated[
        str | None,
        Option("--keep-interval", metavar="TIME", help="Keep one for each TIME, such as 12h."),
    ] = None,
    within: Annotated[
        str | None, Option("--keep-within", metavar="TIME", help="Keep those younger than TIME.")
    ] = None,
    numbers: Annotated[
        list[int] | None,
        Option("--keep-number", metavar="N", min=0, help="Keep checkpoint N; repeatable."),
    ] = None,
    verify: Annotated[bool, Option("--verify", help="Read the newest through first.")] = False,
    dry_run: opt.DryRun = False,
    yes: opt.Yes = False,
    as_json: opt.Json = False,
) -> None:
    """Remove the checkpoints that no --keep option keeps.

    The newest, the pinned and the unreadable always stay.

    \b
    Examples:
      ckptmgr prune runs/a --keep-last 3 --keep-best loss --dry-run
      ckptmgr prune runs/a --keep-best accuracy:2:max --keep-within 2d
      ckptmgr prune s3://bucket/run --keep-every 10000 --yes
    """
    from ckptmgr.storage.io.progress import Progress

    rule, metrics = _rule(last, best or [], unscored or [], every, interval, within, numbers or [])
    with store.open(path) as run:
        _check_labels(run, metrics, needs_steps=every is not None)
        _warn_of_steps(run, numbers or [])
        asks = not (yes or dry_run)
        removed = run.prune(rule, dry_run or asks, verify, progress=Progress(out.shows_bars()))
        if asks and removed:
            list_checkpoints(removed, stderr=True)
            out.confirm(f"Remove {amount_of(removed)} from {run.backend.url}?")
            removed = run.prune(rule | _all_but(removed))
    if as_json:
        out.say_json(removed)
        return
    if removed and not asks:
        list_checkpoints(removed)
    out.say(f"{_verb(dry_run)} {amount_of(removed)}" if removed else "Nothing to remove")


def rm(
    store: opt.Store,
    path: opt.RunPath,
    numbers: pick.Numbers = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    dry_run: opt.DryRun = False,
    yes: opt.Yes = False,
    as_json: opt.Json = False,
) -> None:
    """Remove checkpoints by number, step or metric.

    It takes the newest or a damaged one too, but never a pinned one.

    \b
    Examples:
      ckptmgr rm runs/a 3 4
      ckptmgr rm runs/a --step 700 --yes
    """
    asks = not (yes or dry_run)
    with store.open(path) as run:
        entries = _entries(run, pick.several(run, numbers, steps, bests), half_removed_too=True)
        for entry in entries:
            if entry.pinned:
                raise out.Failure(f"{entry.path} is pinned. Unpin it first")
            if run.catalog.is_link(entry.number):
                raise out.Failure(f"{entry.path} is a symbolic link. Remove the link by hand")
        amount = out.counted(len(entries), "checkpoint")
        if asks:
            list_entries(entries, stderr=True)
            out.confirm(f"Remove {amount} from {run.backend.url}?")
        for entry in () if dry_run else entries:
            run.delete(entry.number)
    if as_json:
        out.say_json([_record(entry) for entry in entries])
        return
    if not asks:
        list_entries(entries)
    out.say(f"{_verb(dry_run)} {amount}")


def gc(
    store: opt.Store,
    path: opt.RunPath,
    older_than: Annotated[
        str | None,
        Option(
            "--older-than",
            metavar="TIME",
            help="A save counts as dead after this long with no heartbeat. By default 15m. "
            "0 ends live saves too.",
        ),
    ] = None,
    dry_run: opt.DryRun = False,
    yes: opt.Yes = False,
    as_json: opt.Json = False,
) -> None:
    """Remove what killed saves and removals left behind.

    \b
    Examples:
      ckptmgr gc s3://bucket/run --dry-run
      ckptmgr gc runs/a --older-than 2h --yes
    """
    age = None if older_than is None else opt.duration(older_than, "--older-than")
    asks = not (yes or dry_run)
    with store.open(path) as run:
        paths = run.gc(age, dry_run or asks)
        if asks and paths:
            for each in paths:
                out.note(each)
            out.confirm(f"Remove {out.counted(len(paths), 'leftover')}?")
            paths = run.gc(age)
    if as_json:
        out.say_json(paths)
        return
    for each in () if asks else paths:
        out.say(each)
    amount = out.counted(len(paths), "leftover")
    out.say(f"{_verb(dry_run)} {amount}" if paths else "Nothing to remove")


def pin(
    store: opt.Store,
    path: opt.RunPath,
    numbers: pick.Numbers = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    as_json: opt.Json = False,
) -> None:
    """Protect checkpoints from prune, rm and retention rules.

    \b
    Examples:
      ckptmgr pin runs/a 7
      ckptmgr pin runs/a --best accuracy:max
    """
    with store.open(path) as run:
        _set_pins(run, pick.several(run, numbers, steps, bests), True, as_json)


def unpin(
    store: opt.Store,
    path: opt.RunPath,
    numbers: pick.Numbers = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    as_json: opt.Json = False,
) -> None:
    """Undo pin.

    \b
    Examples:
      ckptmgr unpin runs/a 7
    """
    with store.open(path) as run:
        _set_pins(run, pick.several(run, numbers, steps, bests), False, as_json)


def _set_pins(run: "Run", numbers: list[int], pinned: bool, as_json: bool) -> None:
    entries = _entries(run, numbers)
    for entry in entries:
        (run.pin if pinned else run.unpin)(entry.number)
    if as_json:
        out.say_json([_record(entry) | {"pinned": pinned} for entry in entries])
        return
    for entry in entries:
        out.say(f"{'Pinned' if pinned else 'Unpinned'} {entry.path}")


def _record(entry: "CatalogEntry") -> dict[str, Any]:
    known = {"number": entry.number, "path": entry.path}
    return entry.checkpoint.to_json() if entry.checkpoint else known


def _entries(
    run: "Run", numbers: Sequence[int], half_removed_too: bool = False
) -> list["CatalogEntry"]:
    """Raises for any wrong number, before anything has changed."""
    from ckptmgr.storage.catalog.fan_out import FanOut
    from ckptmgr.storage.catalog.search import explaining_steps

    entries = run.catalog.look_all(dict.fromkeys(numbers), run.catalog.names())
    for entry in entries:
        if not (half_removed_too and entry.half_removed):
            with explaining_steps(FanOut([run.catalog]), entry.number):
                entry.require()
    return entries


def _rule(
    last: int | None,
    best: list[str],
    unscored: list[str],
    every: int | None,
    interval: str | None,
    within: str | None,
    numbers: list[int],
) -> tuple["Rule", list[str]]:
    """The union of the rules, and the metrics that it goes by."""
    from functools import reduce
    from operator import or_

    from ckptmgr import retention

    ranked = [match.groups() for text in best if (match := _BEST.fullmatch(text))]
    rules = [
        retention.keep_best(metric, int(n or 1), "max" if mode == "max" else "min")
        for metric, n, mode in ranked
    ]
    for match in filter(None, map(_UNSCORED.fullmatch, unscored)):
        rules.append(retention.keep_unscored(match[1], int(match[2]) if match[2] else None))
    if last is not None:
        rules.append(retention.keep_last(last))
    if every is not None:
        rules.append(retention.keep_every(every))
    if interval is not None:
        rules.append(retention.keep_every(interval=opt.duration(interval, "--keep-interval")))
    if within is not None:
        rules.append(retention.keep_within(opt.duration(within, "--keep-within")))
    if numbers:
        rules.append(retention.keep_numbers(numbers))
    if not rules:
        raise ConfigError("Say what to keep, as in --keep-last 3. See 'ckptmgr prune --help'")
    return reduce(or_, rules), [metric for metric, _, _ in ranked]


def _check_labels(run: "Run", metrics: list[str], needs_steps: bool) -> None:
    """A rule keeps nothing if no checkpoint has its label, so a typo would remove the best."""
    if not (metrics or needs_steps):
        return
    checkpoints = [entry.checkpoint for entry in run.survey() if entry.checkpoint]
    known = sorted({name for checkpoint in checkpoints for name in checkpoint.metrics})
    for metric in metrics if checkpoints else ():
        if metric not in known:
            have = out.short(", ".join(map(repr, known)) or "none", 200)
            raise ConfigError(f"No checkpoint has the metric {metric!r}. They have: {have}")
    if needs_steps and checkpoints and all(c.step is None for c in checkpoints):
        raise ConfigError("No checkpoint has a step for --keep-every to go by")


def _warn_of_steps(run: "Run", numbers: list[int]) -> None:
    from ckptmgr.storage.catalog.fan_out import FanOut
    from ckptmgr.storage.catalog.search import step_hint

    for number in sorted(set(numbers) - run.catalog.names().finals) if numbers else ():
        if hint := step_hint(FanOut([run.catalog]), number):
            out.note(f"warning: --keep-number {number} keeps nothing. {hint.partition(', or')[0]}")


def _all_but(removed: Sequence["Checkpoint"]) -> "Rule":
    """The run may have changed while the user was asked. Only what was shown may be removed."""
    from ckptmgr.retention import Rule

    shown = {(checkpoint.number, checkpoint.id) for checkpoint in removed}

    class AllBut(Rule):
        def select(self, checkpoints: Sequence["Checkpoint"], now: object) -> set[int]:
            return {c.number for c in checkpoints if (c.number, c.id) not in shown}

    return AllBut()


def _verb(dry_run: bool) -> str:
    return "Would remove" if dry_run else "Removed"
