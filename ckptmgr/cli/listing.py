"""ls, latest and verify."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli.tables import list_slots
from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
)

if TYPE_CHECKING:
    from ckptmgr.storage.catalog.catalog import CatalogEntry
    from ckptmgr.storage.run.run import Run


def ls(
    path: opt.RunOrFolder,
    as_json: opt.Json = False,
    everything: Annotated[
        bool, Option("--all", help="With --json: also the unfinished and damaged, and a status.")
    ] = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    backend: opt.BackendName = None,
    config: opt.Config = None,
) -> None:
    """List the checkpoints of a run, oldest first.

    It marks those that are pinned, unfinished, or damaged as far as a listing shows.

    \b
    Examples:
      ckptmgr ls runs/a
      ckptmgr ls s3://bucket/run -o endpoint_url=http://localhost:9000
      ckptmgr ls runs/a --json | jq '.[-1].step'
    """

    with opt.opened(path, prefix, storage, backend, config) as run:
        own = run.own_folder()
        slots = run.catalog.each(partial(_weighed, run), [own] if own else run.survey())
    if as_json and everything:
        out.say_json([_with_status(slot) for slot in slots])
        return
    if as_json:
        out.say_json([slot.checkpoint for slot in slots if slot.status == "ok"])
    elif slots:
        list_slots(slots)
    else:
        out.note(f"There is no checkpoint named {prefix}.<number> in {run.backend.url}")
    for slot in slots:
        if slot.exists and slot.status != "ok":
            out.note(f"warning: {slot.reason}")


def latest(
    path: opt.RunOrFolder,
    as_json: opt.Json = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    backend: opt.BackendName = None,
    config: opt.Config = None,
) -> None:
    """Print the path of the newest checkpoint.

    If there is none, it prints nothing and exits with 1.

    \b
    Examples:
      python evaluate.py "$(ckptmgr latest runs/a)"
    """
    from ckptmgr.convert.opening import nothing_in

    with opt.opened(path, prefix, storage, backend, config) as run:
        own = run.own_folder()
        if own and own.status != "ok":
            raise own.error()
        checkpoint = own.checkpoint if own else run.latest()
    if checkpoint is None:
        raise nothing_in(run)
    if as_json:
        out.say_json(checkpoint)
    else:
        out.say_path(checkpoint.path)


def verify(
    path: opt.RunOrFolder,
    number: opt.Number = None,
    everything: Annotated[bool, Option("--all", help="Check every checkpoint.")] = False,
    as_json: opt.Json = False,
    prefix: opt.Prefix = opt.PREFIX,
    storage: opt.Storage = None,
    backend: opt.BackendName = None,
    config: opt.Config = None,
) -> None:
    """Check every byte against its checksum.

    It reads the store, never the cache, and exits with 1 if it finds damage.

    \b
    Examples:
      ckptmgr verify runs/a
      ckptmgr verify gs://bucket/run --all
      ckptmgr verify backup/checkpoint.7
    """
    from ckptmgr.convert.opening import choose, nothing_in

    if everything and number is not None:
        raise ConfigError("Pass a number or --all, but not both")
    results = []
    with opt.opened(path, prefix, storage, backend, config) as run:
        if everything and not run.own_folder():
            slots = [slot for slot in run.survey() if slot.exists]
        else:
            slots = [choose(run, number)]
        for slot in slots:
            try:
                results.append(_verified(run, slot))
            except CheckpointNotFoundError:
                if len(slots) == 1:
                    raise
                out.note(f"warning: {slot.path} was removed meanwhile")
                continue
            if not as_json:
                out.say(_verdict(results[-1]))
    if not results:
        raise nothing_in(run)
    if as_json:
        out.say_json([_with_status(slot) for slot in results])
    if bad := [slot for slot in results if slot.status != "ok"]:
        numbers = ", ".join(str(slot.number) for slot in bad)
        raise out.Failure(f"{len(bad)} of {len(results)} failed in {run.backend.url}: {numbers}")


def _weighed(run: "Run", slot: "CatalogEntry") -> "CatalogEntry":
    """Most missing and short files show in the sum of the sizes, with no index read."""
    from ckptmgr.convert.opening import has_file
    from ckptmgr.format.manifest import MANIFEST

    replica = slot.replica
    if replica is None or slot.status != "ok":
        return slot
    entries = run.backend.list(replica.folder, recursive=True)
    missing = replica.manifest.nbytes - sum(e.size for e in entries if e.name != MANIFEST)
    # A removal takes the manifest first, so with the manifest still there this is none.
    if missing <= 0 or not has_file(run.backend, replica.path(MANIFEST)):
        return slot
    reason = f"{slot.path} lacks {out.size_text(missing)}: a file is missing or cut short"
    return replace(slot, status="damaged", reason=reason)


def _verified(run: "Run", slot: "CatalogEntry") -> "CatalogEntry":
    from ckptmgr.storage.io.contents import reading
    from ckptmgr.storage.io.progress import Progress

    if slot.replica is None or slot.status != "ok":
        return slot
    progress = Progress(out.shows_bars())
    try:
        with (
            progress.bar(f"Verifying {slot.number}", slot.replica.manifest.nbytes),
            reading(slot.replica, run.config, progress) as reader,
        ):
            reader.verify()
    except CorruptCheckpointError as error:
        return replace(slot, status="damaged", reason=str(error))
    return slot


def _verdict(slot: "CatalogEntry") -> str:
    if slot.status == "ok" and slot.checkpoint:
        return f"{slot.number}: ok, {out.size_text(slot.checkpoint.nbytes)}"
    return f"{slot.number}: {slot.status}: {slot.reason}"


def _with_status(slot: "CatalogEntry") -> dict[str, Any]:
    known = {"number": slot.number, "path": slot.path, "pinned": slot.pinned}
    record = out.record_of(slot.checkpoint) if slot.checkpoint else known
    return record | {"status": slot.status, "reason": slot.reason or None}
