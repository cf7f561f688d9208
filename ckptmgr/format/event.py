"""The record that `on_event` gets."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from ckptmgr.format.checkpoint import Checkpoint

Kind = Literal["saved", "resumed", "pruned", "mirrored", "retried", "damaged", "failed"]


@dataclass(frozen=True, kw_only=True)
class CheckpointEvent:
    """Something that a manager did or met. `detail` says it in one line, for a person to read.

    `checkpoint` is None if there is no record, as for a failed save or an unreadable manifest.
    """

    kind: Kind
    checkpoint: Checkpoint | None
    detail: str


Emit = Callable[[Kind, Checkpoint | None, str], None]
"""Reports an event. Any thread may call it, under any lock: it neither waits nor raises."""


def ignore(kind: Kind, checkpoint: Checkpoint | None, detail: str) -> None:
    """The `Emit` of a run that no manager listens to."""
