"""The runs below a folder, which `ls` names when the folder is no run itself."""

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

from ckptmgr.cli import output as out
from ckptmgr.errors import CheckpointError

if TYPE_CHECKING:
    from ckptmgr.storage.catalog.catalog import Catalog

# The path may be a home folder or a whole bucket, so the search is bounded.
_DEPTH = 2
_MOST_FOLDERS = 500
_COLUMNS = (
    out.Column("run", wraps=True),
    out.Column("checkpoints", right=True),
    out.Column("newest", right=True),
    out.Column("step", right=True),
    out.Column("age", right=True),
)


def list_runs(catalog: "Catalog", stderr: bool) -> bool:
    """Print one line for each run up to two folders down. False if there is none."""
    rows: list[list[str]] = []
    folders, left, skipped = _look(catalog, "")[1], _MOST_FOLDERS, 0
    for _ in range(_DEPTH):
        skipped += len(folders[left:])
        found = catalog.each(partial(_look, catalog), folders[:left])
        left -= len(found)
        rows += [row for row, _ in found if row]
        folders = [folder for _, below in found for folder in below]
    if rows:
        runs = out.counted(len(rows), "run")
        out.note(f"{catalog.backend.url} has no checkpoint of its own, but holds {runs}:")
        out.table(_COLUMNS, sorted(rows), stderr)
        if skipped:
            out.note(f"warning: {out.counted(skipped, 'more folder')} went unsearched")
    return bool(rows)


def _look(catalog: "Catalog", folder: str) -> tuple[list[str], list[str]]:
    """The folder's row if it is a run, or else the folders in it."""
    from ckptmgr.storage.backends.paths import join
    from ckptmgr.storage.catalog.replica import open_replica

    try:
        entries = catalog.backend.list(folder)
    except CheckpointError:  # Another user's folder, say.
        return [], []
    if not (numbers := catalog.layout.parse(entries).finals):
        below = [e.name for e in entries if e.is_folder and not e.name.startswith(".")]
        return [], [join(folder, name) for name in below]
    step = age = ""
    with suppress(CheckpointError):
        newest = open_replica(catalog.backend, join(folder, catalog.layout.final(max(numbers))))
        step = "" if newest.manifest.step is None else str(newest.manifest.step)
        age = out.age_text(newest.manifest.created)
    return [folder, str(len(numbers)), str(max(numbers)), step, age], []
