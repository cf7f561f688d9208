"""ls, latest and verify."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.cli.runs import list_runs
from ckptmgr.cli.tables import list_entries, sorted_by, status_of
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedFormatError,
)

if TYPE_CHECKING:
    from ckptmgr.storage.catalog.catalog import CatalogEntry
    from ckptmgr.storage.catalog.search import Search
    from ckptmgr.storage.run.run import Run


def ls(
    store: opt.Store,
    path: opt.RunOrFolder,
    metrics: Annotated[
        list[str] | None,
        Option(
            "--metric",
            metavar="METRIC[:max]",
            help="Show only this metric, and mark its lowest value, or its highest; repeatable.",
        ),
    ] = None,
    sort: Annotated[
        str | None,
        Option(
            "--sort",
            metavar="KEY[:max]",
            help="By number, step, age, size or a metric: the lowest first, or the highest.",
        ),
    ] = None,
    as_json: opt.Json = False,
    everything: Annotated[
        bool, Option("--all", help="With --json: also the unfinished and damaged, and a status.")
    ] = False,
) -> None:
    """List the checkpoints of a run, oldest first.

    It marks the pinned, the unfinished, a losing branch, and damage that a listing shows.
    Given a folder of runs, it names them.

    \b
    Examples:
      ckptmgr ls runs/a
      ckptmgr ls runs/a --metric loss --sort accuracy:max
      ckptmgr ls s3://bucket/run -o endpoint_url=http://localhost:9000
      ckptmgr ls runs/a --json | jq '.[-1].step'
    """
    from ckptmgr.storage.catalog.ranking import losing_note, mark_losing

    with store.open(path) as run:
        own = run.catalog.own_folder()
        entries = run.catalog.each(partial(_size_checked, run), [own] if own else run.survey())
        has_runs = not entries and list_runs(run.catalog, stderr=as_json)
    entries = mark_losing({run.catalog: entries})[run.catalog]
    shown = [pick.best_by(text) for text in metrics or ()]
    if sort is not None:
        entries, by_metric = sorted_by(entries, order := pick.best_by(sort))
        if by_metric:
            shown = [order, *(each for each in shown if each.best != order.best)]
    _check_metrics(entries, shown, run.backend.url)
    if as_json and metrics:
        entries = [_with_only(entry, shown) for entry in entries]
    if as_json and everything:
        out.say_json([_with_status(entry) for entry in entries])
        return
    if as_json:
        out.say_json([entry.checkpoint for entry in entries if status_of(entry) == "ok"])
    elif entries:
        list_entries(entries, metrics=shown)
    elif not has_runs:
        out.note(f"There is no checkpoint named {store.prefix}.<number> in {run.backend.url}")
    for entry in entries:
        if entry.exists and entry.status != "ok":
            out.note(f"warning: {entry.reason}")
    if losing := [entry.number for entry in entries if entry.losing]:
        out.note(f"warning: {losing_note(run.catalog, losing)}")


def latest(store: opt.Store, path: opt.RunOrFolder, as_json: opt.Json = False) -> None:
    """Print the path of the newest checkpoint.

    If there is none, it prints nothing and exits with 1.

    \b
    Examples:
      python evaluate.py "$(ckptmgr latest runs/a)"
    """
    with store.open(path) as run:
        selection = run.select(or_folder=True)
        checkpoint = selection.latest()
    if checkpoint is None:
        raise selection.empty_error()
    if as_json:
        out.say_json(checkpoint)
    else:
        out.say_path(checkpoint.path)


def verify(
    store: opt.Store,
    path: opt.RunOrFolder,
    number: opt.Number = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    everything: Annotated[bool, Option("--all", help="Check every checkpoint.")] = False,
    as_json: opt.Json = False,
) -> None:
    """Check every byte against its checksum.

    It reads the store, never the cache, and exits with 1 if it finds damage.

    \b
    Examples:
      ckptmgr verify runs/a
      ckptmgr verify runs/a --best loss
      ckptmgr verify gs://bucket/run --all
      ckptmgr verify backup/checkpoint.7
    """
    if everything and (number is not None or steps or bests):
        raise ConfigError("Name a checkpoint or pass --all, but not both")
    asked, results = pick.one(store, path, number, steps, bests), []
    with store.open(path) as run:
        selection = run.select(asked, or_folder=True)
        if everything and selection.falls_back:
            entries = [entry for entry in run.survey() if entry.exists]
        else:
            entries = [selection.choose().best]
        for entry in entries:
            try:
                results.append(_verified(run, entry))
            except CheckpointNotFoundError:
                if len(entries) == 1:
                    raise
                out.note(f"warning: {entry.path} was removed meanwhile")
                continue
            if not as_json:
                out.say(_verdict(results[-1]))
    if not results:
        raise selection.empty_error()
    if as_json:
        out.say_json([_with_status(entry) for entry in results])
    if bad := [entry for entry in results if entry.status != "ok"]:
        numbers = ", ".join(str(entry.number) for entry in bad)
        raise out.Failure(f"{len(bad)} of {len(results)} failed in {run.backend.url}: {numbers}")


def _check_metrics(entries: list["CatalogEntry"], metrics: list["Search"], url: str) -> None:
    """A misspelt metric would list as an empty column, in an order that means nothing."""
    checkpoints = [entry.checkpoint for entry in entries if entry.checkpoint]
    for metric in metrics if checkpoints else ():
        if all(metric.best not in checkpoint.metrics for checkpoint in checkpoints):
            raise CheckpointNotFoundError(metric.why_none(checkpoints, url))


def _with_only(entry: "CatalogEntry", metrics: list["Search"]) -> "CatalogEntry":
    if entry.checkpoint is None:
        return entry
    names = {metric.best for metric in metrics}
    kept = {name: value for name, value in entry.checkpoint.metrics.items() if name in names}
    return replace(entry, checkpoint=replace(entry.checkpoint, metrics=kept))


def _size_checked(run: "Run", entry: "CatalogEntry") -> "CatalogEntry":
    """Most missing and short files show in the sum of the sizes, with no index read."""
    from ckptmgr.convert.arguments import has_file
    from ckptmgr.format.manifest import MANIFEST

    replica = entry.replica
    if replica is None or entry.status != "ok" or replica.is_part:
        return entry
    entries = run.backend.list(replica.folder, recursive=True)
    uncounted = {MANIFEST, *entry.late.files}
    missing = replica.manifest.nbytes - sum(e.size for e in entries if e.name not in uncounted)
    # A removal deletes the manifest first. If that is still there, this is damage.
    if missing <= 0 or not has_file(run.backend, replica.path(MANIFEST)):
        return entry
    reason = f"{entry.path} lacks {out.size_text(missing)}: a file is missing or cut short"
    return replace(entry, status="damaged", reason=reason)


def _verified(run: "Run", entry: "CatalogEntry") -> "CatalogEntry":
    from ckptmgr.storage.io.contents import reading
    from ckptmgr.storage.io.progress import Progress

    if entry.replica is None or entry.status != "ok":
        return entry
    progress = Progress(out.shows_bars())
    try:
        with (
            progress.bar(f"Verifying {entry.number}", entry.replica.manifest.nbytes),
            reading(entry.replica, run.config, progress) as reader,
        ):
            reader.verify()
    except CorruptCheckpointError as error:
        return replace(entry, status="damaged", reason=str(error))
    except UnsupportedFormatError as error:
        return replace(entry, status="newer format", reason=str(error))
    return entry


def _verdict(entry: "CatalogEntry") -> str:
    if entry.status == "ok" and entry.checkpoint:
        return f"{entry.number}: ok, {out.size_text(entry.checkpoint.nbytes)}"
    return f"{entry.number}: {entry.status}: {entry.reason}"


def _with_status(entry: "CatalogEntry") -> dict[str, Any]:
    known = {"number": entry.number, "path": entry.path, "pinned": entry.pinned}
    record = entry.checkpoint.to_json() if entry.checkpoint else known
    return record | {"status": status_of(entry), "reason": entry.reason or None}
