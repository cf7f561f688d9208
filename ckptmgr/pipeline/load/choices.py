"""Which checkpoints a load may choose from. Needs no torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ckptmgr.errors import CheckpointNotFoundError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.storage.catalog.finding import Found
from ckptmgr.storage.replication.replicated_run import ReplicatedRun


@dataclass(frozen=True)
class Choices:
    """The checkpoints to try, best first; how any rank finds one; and whom to tell of damage."""

    candidates: Callable[[], Iterator[Found]]
    find: Callable[[int], Found]
    mark_damaged: Callable[[int], None]
    #: For damage in the first place that a mirror made up for.
    mark_repaired: Callable[[int], None]
    #: False if the caller named one checkpoint: then its damage is raised as it is.
    steps_back: bool


def choices_in(replicated: ReplicatedRun, number: int | Checkpoint | None) -> Choices:
    """A run's checkpoints, newest first, or the one of that number."""
    return Choices(
        lambda: replicated.candidates(number),
        replicated.find,
        replicated.mark_damaged,
        replicated.primary.catalog.damaged.add,
        steps_back=number is None,
    )


def choices_at(replicated: ReplicatedRun) -> Choices:
    """The checkpoint whose own folder `replicated` was opened on, or else the run's."""
    if (slot := replicated.primary.own_folder()) is None:
        return choices_in(replicated, None)
    found = Found(slot.number, [slot])
    return replace(
        choices_in(replicated, found.number), candidates=lambda: iter([found]), find=lambda _: found
    )


def nothing_there(url: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"There is no checkpoint in {url}. Check the path and the prefix."
    )
