"""check: whether the user's own store does what the promises need."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from typer import Argument

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli.own_folder import own_folder
from ckptmgr.errors import StorageError

# Someone is waiting for the answer, so a wrong endpoint must not take minutes of retries.
_IMPATIENT = '{"retry_deadline": 15}'
_STYLES = {"ok": "green", "limited": "yellow", "failed": "red"}
_COLUMNS = (out.Column(""), out.Column(""), out.Column("", wraps=True))


def check(
    store: opt.Store,
    path: Annotated[str, Argument(metavar="URL", help="A folder or a URL to try.")],
    as_json: opt.Json = False,
) -> None:
    """Try whether a store is safe for checkpoints.

    It tries writes, listings, ranges, an atomic create under a race, copies and deletes, and prints
    what holds and what to set. It works in a new folder within URL, and then removes that folder.
    It exits with 1 if anything fails.

    \b
    Examples:
      ckptmgr check /mnt/shared
      ckptmgr check s3://bucket/runs -o endpoint_url=http://localhost:9000
    """
    from ckptmgr.storage.backends.probes import Probes

    store = replace(store, config=store.config or _IMPATIENT)
    with store.open(path) as run, own_folder(run, "check") as folder:
        probes = Probes(run.backend, folder)
        try:
            findings = list(probes.run())
        finally:
            with suppress(StorageError):  # The removal of the folder reports what is left.
                probes.remove_files()
    if as_json:
        out.say_json({"path": run.backend.url, "checks": findings})
    else:
        rows: list[list[out.Cell]] = [
            [
                each.name,
                out.Styled(each.status, _STYLES.get(each.status, "")),
                ". ".join(filter(None, (each.detail, each.advice))),
            ]
            for each in findings
        ]
        out.table(_COLUMNS, rows)
    if failed := [each.name for each in findings if each.status == "failed"]:
        raise out.Failure(f"{run.backend.url} failed: {', '.join(failed)}")
    if not as_json:
        out.say(f"{run.backend.url} does what the promises need")
