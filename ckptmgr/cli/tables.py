"""The table of checkpoints that several commands show."""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from ckptmgr.cli import output as out
from ckptmgr.cli.output import Cell, Column, Styled, table

if TYPE_CHECKING:
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.storage.catalog.catalog import CatalogEntry
    from ckptmgr.storage.catalog.search import Search

STYLES = {
    "ok": "green",
    "best": "green",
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
    Column("compression"),
    Column("state"),
)
_GAP = 2
# What --sort takes besides a metric.
_FIELDS: dict[str, Callable[["Checkpoint"], float | None]] = {
    "number": lambda checkpoint: checkpoint.number,
    "step": lambda checkpoint: checkpoint.step,
    "age": lambda checkpoint: -checkpoint.created.timestamp(),
    "size": lambda checkpoint: checkpoint.nbytes,
}


class _Row(NamedTuple):
    number: int
    checkpoint: "Checkpoint | None"
    status: str
    pinned: bool


def list_checkpoints(checkpoints: Iterable["Checkpoint"], stderr: bool = False) -> None:
    _print([_Row(c.number, c, "ok", c.pinned) for c in checkpoints], (), stderr)


def list_entries(
    entries: Iterable["CatalogEntry"], stderr: bool = False, metrics: Sequence["Search"] = ()
) -> None:
    """Each of `metrics` gets a column, with a star on its best. The first also marks the row."""
    _print([_Row(e.number, e.checkpoint, status_of(e), e.pinned) for e in entries], metrics, stderr)


def status_of(entry: "CatalogEntry") -> str:
    return "losing branch" if entry.losing and entry.status == "ok" else entry.status


def compression_of(checkpoint: "Checkpoint") -> str:
    if not (saved := checkpoint.bytes_saved_by_compression):
        return ""
    return f"saves {out.size_text(saved)} ({100 * saved // (checkpoint.nbytes + saved)}%)"


def amount_of(checkpoints: Sequence["Checkpoint"]) -> str:
    size = out.size_text(sum(checkpoint.nbytes for checkpoint in checkpoints))
    return f"{out.counted(len(checkpoints), 'checkpoint')} ({size})"


def sorted_by(
    entries: Sequence["CatalogEntry"], order: "Search"
) -> tuple[list["CatalogEntry"], bool]:
    """The entries, with those that lack the key last, and whether the key is a metric."""
    name, sign = order.best or "", -1 if order.mode == "max" else 1
    field = _FIELDS.get(name)

    def key(entry: "CatalogEntry") -> tuple[bool, float, int]:
        value: float | None = entry.number if name == "number" else None
        if entry.checkpoint is not None:
            value = field(entry.checkpoint) if field else entry.checkpoint.metrics.get(name)
        if value is None or math.isnan(value):
            return True, 0, entry.number
        # Of two with the same metric the later is the better, as for `find`.
        return False, sign * value, entry.number if field else -entry.number

    return sorted(entries, key=key), field is None


def _print(rows: Sequence[_Row], metrics: Sequence["Search"], stderr: bool) -> None:
    """One line for each row. A terminal gets as many of the metrics as fit."""
    intact = [row.checkpoint for row in rows if row.checkpoint and row.status == "ok"]
    bests = [metric.match(intact) for metric in metrics]
    columns = list(_COLUMNS)
    cells = [_cells(row, best=bests[0] if bests else None) for row in rows]
    room = _room(columns, cells, stderr)
    if not metrics:
        columns.append(Column("metrics"))
        for row, line in zip(rows, cells, strict=True):
            line.append(_fitting(row.checkpoint.metrics, room) if row.checkpoint else "")
    for at, (metric, best) in enumerate(zip(metrics, bests, strict=True)):
        name = metric.best or ""
        title = out.short(out.plain(name), 24)
        values = [_value(row.checkpoint, name, best) for row in rows]
        width = max(map(_width, [title, *values]))
        if at and width > room:
            out.note(f"warning: No room for {out.counted(len(metrics) - at, 'more metric')}")
            break
        room -= width + _GAP
        columns.append(Column(title))
        for line, value in zip(cells, values, strict=True):
            line.append(value)
    table(columns, cells, stderr)


def _cells(row: _Row, best: "Checkpoint | None") -> list[Cell]:
    checkpoint = row.checkpoint
    marks = [row.status] * (row.status != "ok") + ["pinned"] * row.pinned
    if checkpoint is not None:
        marks += ["NaN"] * checkpoint.saw_nan + ["best"] * (checkpoint is best)
    state = Styled(", ".join(marks), STYLES.get(marks[0], "red") if marks else "")
    if checkpoint is None:
        return [str(row.number), "", "", "", "", state]
    step = "" if checkpoint.step is None else str(checkpoint.step)
    age, size = out.age_text(checkpoint.created), out.size_text(checkpoint.nbytes)
    return [str(row.number), step, age, size, compression_of(checkpoint), state]


def _value(checkpoint: "Checkpoint | None", name: str, best: "Checkpoint | None") -> str:
    if checkpoint is None or name not in checkpoint.metrics:
        return ""
    return f"{checkpoint.metrics[name]:.5g}{'*' * (checkpoint is best)}"


def _room(columns: Sequence[Column], cells: Sequence[Sequence[Cell]], stderr: bool) -> float:
    """The width that these columns leave on the terminal. A pipe has no limit."""
    stream = sys.stderr if stderr else sys.stdout
    if stream is None or not stream.isatty():
        return math.inf
    from rich.console import Console

    room = Console(stderr=stderr).width
    for column, own in zip(columns, zip(*cells, strict=True), strict=False):
        if width := max(len(cell if isinstance(cell, str) else cell.text) for cell in own):
            room -= max(width, len(column.title)) + _GAP
    return room


def _fitting(metrics: Mapping[str, float], room: float) -> str:
    """The first metrics, whole, and a count of those that are left out."""
    if room == math.inf:
        return out.metrics_text(metrics)
    parts = [out.plain(out.metrics_text({name: value})) for name, value in metrics.items()]
    # Each takes four cells at least.
    for count in range(min(len(parts), max(int(room), 0) // 4 + 1), 0, -1):
        more = [f"+{len(parts) - count} more"] * (count < len(parts))
        if _width(text := " ".join(parts[:count] + more)) <= room:
            return text
    return f"+{len(parts)} more" if parts else ""


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)
