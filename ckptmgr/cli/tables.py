"""The table of checkpoints that several commands show."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from ckptmgr.cli import output as out
from ckptmgr.cli.output import Cell, Column, Styled, table

if TYPE_CHECKING:
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.storage.catalog.catalog import CatalogEntry

STYLES = {
    "ok": "green",
    "pinned": "cyan",
    "unfinished": "yellow",
    "newer format": "yellow",
    "losing branch": "yellow",
}
_COLUMNS = (
    Column("N", right=True),
    Column("step", right=True),
    Column("age", right=True),
    Column("size", right=True),
    Column("state"),
    Column("metrics", wraps=True),
)


def list_checkpoints(checkpoints: Iterable["Checkpoint"], stderr: bool = False) -> None:
    table(_COLUMNS, [_row(c.number, c, "ok", c.pinned) for c in checkpoints], stderr)


def list_entries(entries: Iterable["CatalogEntry"], stderr: bool = False) -> None:
    table(_COLUMNS, [_row(e.number, e.checkpoint, status_of(e), e.pinned) for e in entries], stderr)


def status_of(entry: "CatalogEntry") -> str:
    return "losing branch" if entry.losing and entry.status == "ok" else entry.status


def amount_of(checkpoints: Sequence["Checkpoint"]) -> str:
    size = out.size_text(sum(checkpoint.nbytes for checkpoint in checkpoints))
    return f"{out.counted(len(checkpoints), 'checkpoint')} ({size})"


def _row(number: int, checkpoint: "Checkpoint | None", status: str, pinned: bool) -> list[Cell]:
    marks = [status] * (status != "ok") + ["pinned"] * pinned
    if checkpoint is not None and checkpoint.saw_nan:
        marks.append("NaN")
    state = Styled(", ".join(marks), STYLES.get(marks[0], "red") if marks else "")
    if checkpoint is None:
        return [str(number), "", "", "", state, ""]
    return [
        str(number),
        "" if checkpoint.step is None else str(checkpoint.step),
        out.age_text(checkpoint.created),
        out.size_text(checkpoint.nbytes),
        state,
        out.metrics_text(checkpoint.metrics),
    ]
