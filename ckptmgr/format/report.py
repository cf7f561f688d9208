"""The record of how a checkpoint matched the objects that it was loaded into."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ResumeReport:
    """The key paths that did not match, over all ranks, spelled as they are after a `rename`.

    `missing` are in the objects but not in the checkpoint, and `unexpected` the other way round.
    `resized` were saved with another shape, and were skipped or filled in part.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    resized: tuple[str, ...] = ()
