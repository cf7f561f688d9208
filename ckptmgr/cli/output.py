"""All that the commands print. Text from a checkpoint is never read as markup or escape codes."""

import json
import math
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, is_dataclass
from datetime import datetime
from typing import Any, NamedTuple

from ckptmgr.errors import ConfigError


class Failure(Exception):
    """The command could not do its work. The message is the one line to print."""


class ClosedPipe(Exception):
    """Whoever read stdout has stopped."""


class Column(NamedTuple):
    """A column of a table. One that `wraps` is wrapped on a narrow terminal."""

    title: str
    right: bool = False
    wraps: bool = False


class Styled(NamedTuple):
    """A cell with one of rich's styles."""

    text: str
    style: str


Cell = str | Styled


def plain(text: str) -> str:
    """`text` on one line, with what a terminal would act on spelled out, as in a Python string."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(text: str = "") -> None:
    """One line on stdout."""
    _write(plain(text) + "\n")


def say_path(path: str) -> None:
    """A path on stdout. A script gets its exact bytes."""
    if sys.stdout is None or sys.stdout.isatty() or not hasattr(sys.stdout, "buffer"):
        say(path)
    else:
        _write(os.fsencode(path) + b"\n")


def note(text: str, end: str = "\n") -> None:
    """One line on stderr."""
    if sys.stderr is not None:
        with suppress(OSError):
            # A progress bar may occupy the line.
            start = "\r\x1b[K" if "tqdm" in sys.modules and sys.stderr.isatty() else ""
            sys.stderr.write(start + plain(text) + end)
            sys.stderr.flush()


def say_json(value: Any, indent: int | None = 2) -> None:
    """Strict JSON on stdout, in ASCII: NaN and the infinities are null."""
    _write(json.dumps(_jsonable(value), indent=indent, allow_nan=False) + "\n")


def table(columns: Sequence[Column], rows: Iterable[Sequence[Cell]], stderr: bool = False) -> None:
    """A table with no empty column. A terminal gets colour and wrapping, a pipe one line a row."""
    cells = [[Styled(c, "") if isinstance(c, str) else c for c in row] for row in rows]
    used = [at for at in range(len(columns)) if any(row[at].text for row in cells)]
    columns = [columns[at] for at in used]
    cells = [[Styled(plain(row[at].text), row[at].style) for at in used] for row in cells]
    stream = sys.stderr if stderr else sys.stdout
    on_terminal = stream is not None and stream.isatty()
    lines = _fitted(columns, cells, stderr) if on_terminal else _aligned(columns, cells)
    text = "".join(f"{line.rstrip()}\n" for line in lines)
    if not stderr:
        _write(text)
    elif stream is not None:
        stream.write(text)


def _fitted(columns: Sequence[Column], cells: list[list[Styled]], stderr: bool) -> list[str]:
    from rich.console import Console
    from rich.text import Text

    from ckptmgr.cli.wrapping import column_widths, lines_of

    if any(column.title for column in columns):
        cells = [[Styled(column.title, "bold") for column in columns], *cells]
    console, texts = Console(stderr=stderr), [[cell.text for cell in row] for row in cells]
    width, right = console.width, [column.right for column in columns]
    widths = column_widths(texts, [column.wraps for column in columns], width)
    with console.capture() as capture:
        for row, own in zip(cells, texts, strict=True):
            for pieces in lines_of(own, widths, right, width):
                line = Text()
                for offset, piece, column in pieces:
                    line.append(" " * (offset - line.cell_len)).append(piece, row[column].style)
                console.print(line, soft_wrap=True)
    return capture.get().splitlines()


def _aligned(columns: Sequence[Column], cells: list[list[Styled]]) -> list[str]:
    """With nothing to wrap or colour, rich would only cost time."""
    rows = [[cell.text for cell in row] for row in cells]
    if any(column.title for column in columns):
        rows.insert(0, [column.title for column in columns])
    widths = [max(map(len, texts)) for texts in zip(*rows, strict=True)]
    return [
        "  ".join(
            text.rjust(width) if column.right else text.ljust(width)
            for text, column, width in zip(row, columns, widths, strict=True)
        )
        for row in rows
    ]


def confirm(question: str) -> None:
    """Return only if the user says yes."""
    if sys.stdin is None or not sys.stdin.isatty():
        raise ConfigError("Nothing was removed: there is no terminal to ask on. Pass --yes")
    note(f"{question} [y/N] ", end="")
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Failure("Nothing was removed")


def shows_bars() -> bool:
    """Bars go to stderr, if that is a terminal."""
    return sys.stderr is not None and sys.stderr.isatty()


def size_text(nbytes: float) -> str:
    """Three digits, and a decimal unit."""
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if nbytes < 999.5:
            return f"{nbytes:.3g} {unit}"
        nbytes /= 1000
    return f"{nbytes:.3g} PB"


def age_text(then: datetime) -> str:
    """In the largest unit of which two have passed."""
    seconds = max(int((datetime.now(then.tzinfo) - then).total_seconds()), 0)
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= 2 * length:
            return f"{seconds // length}{unit}"
    return f"{seconds}s"


def metrics_text(metrics: Mapping[str, float]) -> str:
    return " ".join(f"{short(name, 40)}={value:.5g}" for name, value in metrics.items())


def short(text: str, limit: int) -> str:
    return text if len(text) <= limit else f"{text[: limit - 3]}..."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _jsonable(value: Any) -> Any:
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if hasattr(value, "to_json"):
        return _jsonable(value.to_json())
    if is_dataclass(value) and not isinstance(value, type):
        return _jsonable(asdict(value))
    return value.isoformat() if isinstance(value, datetime) else value


def _write(data: str | bytes) -> None:
    stream = sys.stdout
    if stream is None:
        raise ClosedPipe
    try:
        if isinstance(data, bytes):
            stream.buffer.write(data)
        else:
            encoding = stream.encoding or "utf-8"
            stream.write(data.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except BrokenPipeError:
        raise ClosedPipe from None
    except OSError as error:
        raise Failure(f"Cannot write to stdout: {error.strerror}") from None
