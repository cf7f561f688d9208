"""Choosing the checkpoint to read, among places whose contents change meanwhile."""

import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from ckptmgr.errors import CheckpointNotFoundError, CorruptCheckpointError, UnsupportedFormatError
from ckptmgr.format.checkpoint import Checkpoint, checkpoint_of
from ckptmgr.format.manifest import MANIFEST
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.names import PINNED, Names
from ckptmgr.storage.catalog.replica import Replica, open_replica

logger = logging.getLogger(__name__)

Listings = Sequence[Names | None]
"""One listing for each place, None where it gave no answer."""


@dataclass(frozen=True)
class Found:
    """What each place holds under one number, the first place first."""

    number: int
    slots: Sequence[CatalogEntry]

    @property
    def exists(self) -> bool:
        return any(slot.exists for slot in self.slots)

    @property
    def best(self) -> CatalogEntry:
        """The slot that speaks for all. A newer format outranks damage: it stops a resume."""
        order = ("ok", "newer format", "damaged", "unfinished", "absent")
        return min(self.slots, key=lambda slot: order.index(slot.status))

    def open(self) -> tuple[Checkpoint, list[Replica]]:
        """The checkpoint, and every copy of its id, best first."""
        slots = sorted(self.slots, key=lambda slot: slot.status != "ok")
        copies = [slot.replica for slot in slots if slot.replica]
        checkpoint = next((slot.checkpoint for slot in slots if slot.checkpoint), None)
        # Two copies that each lack their index cannot mend each other.
        if checkpoint is None or self.best.status != "ok":
            raise self.best.error()
        for other in copies:
            if other.manifest.id != checkpoint.id:
                logger.warning("%s is another checkpoint than %s", other.url, checkpoint.path)
        return checkpoint, [copy for copy in copies if copy.manifest.id == checkpoint.id]


def newest_first(
    list_all: Callable[[], Listings], look: Callable[[int, Listings], Sequence[CatalogEntry]]
) -> Iterator[Found]:
    """Each number that holds a checkpoint, damaged or not, from the highest down.

    It lists again before each, so a caller whose checkpoint vanished gets the one that replaced it.
    It ends only when the listings have come to rest: one alone may miss both an old checkpoint and
    its successor.
    """
    given: set[int] = set()
    history: list[Listings] = []
    while True:
        listings = list_all()
        numbers = {n for names in listings if names for n in names.finals} - given
        # A folder can also change within, and that takes one more round to show.
        rounds = 2 if numbers else 1
        if history[-rounds:] == [listings] * rounds:
            return
        history = [*history[-1:], listings]
        for number in sorted(numbers, reverse=True):
            found = Found(number, look(number, listings))
            if found.exists:
                given.add(number)
                history = []
                yield found
                break


def latest_of(candidates: Iterable[Found]) -> Checkpoint | None:
    """The first that is not damaged. None only if there is no candidate at all."""
    damage = None
    for found in candidates:
        try:
            return found.open()[0]
        except CorruptCheckpointError as error:
            logger.warning("Passing the damaged checkpoint %d: %s", found.number, error)
            damage = damage or error
    if damage is not None:
        raise CorruptCheckpointError(
            f"Every checkpoint of the run is damaged. The newest: {damage}"
        ) from damage
    return None


def lone_slot(backend: Backend) -> CatalogEntry:
    """The checkpoint whose own folder `backend` is opened on. Its number is 0 if it has none."""
    number, url = number_in_name(backend.url) or 0, backend.url
    slot = CatalogEntry(number=number, path=url, status="ok")
    try:
        replica = open_replica(backend, "")
    except CheckpointNotFoundError:
        return replace(slot, status="damaged", reason=f"{url}/{MANIFEST} is missing")
    except CorruptCheckpointError as error:
        return replace(slot, status="damaged", reason=str(error))
    except UnsupportedFormatError as error:
        return replace(slot, status="newer format", reason=str(error))
    pinned = any(entry.name == PINNED for entry in backend.list(""))
    checkpoint = checkpoint_of(replica.manifest, number, url, pinned)
    return replace(slot, checkpoint=checkpoint, replica=replica, pinned=pinned)


def number_in_name(url: str) -> int | None:
    match = re.search(r"[^/]\.(0|[1-9][0-9]*)\Z", url)
    return int(match[1]) if match else None
