"""Which checkpoints a load may choose from. Needs no torch."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ckptmgr.errors import CheckpointNotFoundError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.storage.catalog.finding import Found
from ckptmgr.storage.replication.replicated_run import Places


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


def choices_in(places: Places, number: int | Checkpoint | None) -> Choices:
    """A run's checkpoints, newest first, or the one of that number."""
    return Choices(
        lambda: places.candidates(number),
        places.find,
        places.mark_damaged,
        places.primary.catalog.damaged.add,
        steps_back=number is None,
    )


def choices_at(places: Places) -> Choices:
    """The checkpoint whose own folder `places` was opened on, or else the run's."""
    if (slot := places.primary.own_folder()) is None:
        return choices_in(places, None)
    found = Found(slot.number, [slot])
    return replace(
        choices_in(places, found.number), candidates=lambda: iter([found]), find=lambda _: found
    )


def nothing_there(url: str) -> CheckpointNotFoundError:
    return CheckpointNotFoundError(
        f"There is no checkpoint in {url}. Check the path and the prefix."
    )
