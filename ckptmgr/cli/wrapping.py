"""Lays out a table's rows for a narrow terminal, and never breaks a word or a name that fits."""

import re
from collections.abc import Iterator, Sequence

from rich.cells import cell_len

Line = list[tuple[int, str, int]]
"""The pieces of one line: where each starts, its text, and the column that it belongs to."""

_GAP = 2
_NARROWEST = 12


def column_widths(rows: Sequence[Sequence[str]], wraps: Sequence[bool], width: int) -> list[int]:
    """The widest of the columns that wrap gives way, until the table fits."""
    widths = [min(max(map(cell_len, texts)), width) for texts in zip(*rows, strict=True)]
    for _ in range(sum(widths) + _GAP * (len(widths) - 1) - width):
        flexible = [at for at, w in enumerate(widths) if wraps[at] and w > _NARROWEST]
        if flexible:
            widths[max(flexible, key=widths.__getitem__)] -= 1
    return widths


def lines_of(
    row: Sequence[str], widths: Sequence[int], right: Sequence[bool], width: int
) -> list[Line]:
    """A cell that is too wide for its column runs on, and the next cell then moves down a line."""
    lines: list[Line] = [[]]
    start = free = 0
    for column, text in enumerate(row):
        if text:
            at = start + (max(widths[column] - cell_len(text), 0) if right[column] else 0)
            for number, (offset, piece) in enumerate(_wrapped(text, at, width)):
                if number or offset < free:
                    lines.append([])
                lines[-1].append((offset, piece, column))
                free = offset + cell_len(piece) + _GAP
        start += widths[column] + _GAP
    return lines


def _wrapped(text: str, start: int, width: int) -> Iterator[tuple[int, str]]:
    """Lines with their offsets. A long word starts further left, so that it stays whole."""
    line = ""
    for word in _words(text, width):
        if line.strip() and start + cell_len((line + word).rstrip()) > width:
            yield _placed(line, start, width)
            line = ""
        line += word
    yield _placed(line, start, width)


def _placed(line: str, start: int, width: int) -> tuple[int, str]:
    line = line.rstrip()
    if cell_len(line) > width:
        line = line.lstrip()
    return max(min(start, width - cell_len(line)), 0), line


def _words(text: str, width: int) -> Iterator[str]:
    """Only a name that is wider than the terminal is cut, and only after a slash or a dot."""
    for word in re.findall(r" *[^ ]+ *", text):
        if cell_len(word.strip()) <= width:
            yield word
        else:
            yield from filter(None, re.split(r"(?<=[/.])", word))
