"""ls, latest and verify."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli.tables import list_entries, status_of
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedFormatError,
)

if TYPE_CHECKING:
    from ckptmgr.storage.catalog.catalog import CatalogEntry
    from ckptmgr.storage.run.run import Run


def ls(
    store: opt.Store,
    path: opt.RunOrFolder,
    as_json: opt.Json = False,
    everything: Annotated[
        bool, Option("--all", help="With --json: also the unfinished and damaged, and a status.")
    ] = False,
) -> None:
    """List the checkpoints of a run, oldest first.

    It marks the pinned, the unfinished, a losing branch, and damage that a listing shows.

    \b
    Examples:
      ckptmgr ls runs/a
      ckptmgr ls s3://bucket/run -o endpoint_url=http://localhost:9000
      ckptmgr ls runs/a --json | jq '.[-1].step'
    """
    from ckptmgr.storage.catalog.ranking import losing_note, mark_losing

    with store.open(path) as run:
        own = run.catalog.own_folder()
        entries = run.catalog.each(partial(_size_checked, run), [own] if own else run.survey())
    entries = mark_losing({run.catalog: entries})[run.catalog]
    if as_json and everything:
        out.say_json([_with_status(entry) for entry in entries])
        return
    if as_json:
        out.say_json([entry.checkpoint for entry in entries if status_of(entry) == "ok"])
    elif entries:
        list_entries(entries)
    else:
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
    everything: Annotated[bool, Option("--all", help="Check every checkpoint.")] = False,
    as_json: opt.Json = False,
) -> None:
    """Check every byte against its checksum.

    It reads the store, never the cache, and exits with 1 if it finds damage.

    \b
    Examples:
      ckptmgr verify runs/a
      ckptmgr verify gs://bucket/run --all
      ckptmgr verify backup/checkpoint.7
    """
    if everything and number is not None:
        raise ConfigError("Pass a number or --all, but not both")
    results = []
    with store.open(path) as run:
        selection = run.select(number, or_folder=True)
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


def _size_checked(run: "Run", entry: "CatalogEntry") -> "CatalogEntry":
    """Most missing and short files show in the sum of the sizes, with no index read."""
    from ckptmgr.convert.arguments import has_file
    from ckptmgr.format.manifest import MANIFEST

    replica = entry.replica
    if replica is None or entry.status != "ok":
        return entry
    entries = run.backend.list(replica.folder, recursive=True)
    missing = replica.manifest.nbytes - sum(e.size for e in entries if e.name != MANIFEST)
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
    record = out.record_of(entry.checkpoint) if entry.checkpoint else known
    return record | {"status": status_of(entry), "reason": entry.reason or None}
