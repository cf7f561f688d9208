"""The one load path: choose, check, read and apply. On damage, all ranks fall back together."""

import gc
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

import torch

from ckptmgr.config import MIB
from ckptmgr.distributed.collective import Collective
from ckptmgr.errors import (
    CheckpointError,
    CheckpointNotFoundError,
    CoordinationError,
    CorruptCheckpointError,
    StateMismatchError,
)
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load.peers.policy import PeerReads
from ckptmgr.pipeline.load.read_plan import ReadPlan, sections_for
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.records import Target, WantedFolder
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.catalog.selection import Opened, Selection
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reader import all_of
from ckptmgr.storage.io.requests import ReadRequests
from ckptmgr_aio.cancel import CancelScope

logger = logging.getLogger(__name__)

T = TypeVar("T")
_Reads = dict[str, ReadRequests]


class Recipe(Protocol):
    """What the state package has planned for one checkpoint."""

    @property
    def targets(self) -> Sequence[Target]: ...

    @property
    def folders(self) -> Sequence[WantedFolder]: ...

    def apply(self, folders: Mapping[WantedFolder, Path]) -> Any: ...


R = TypeVar("R", bound=Recipe)


class _FallBackError(Exception):
    """Some rank found the checkpoint damaged, or gone. All ranks raise this together."""

    def __init__(self, error: CheckpointError) -> None:
        self.error = error


def _without_frames(error: CheckpointError) -> CheckpointError:
    """`error` and its causes lose their tracebacks, whose frames hold the tensors of a load."""
    chain: list[BaseException] = [error]
    for link in chain:
        link.__traceback__ = None
        chain += [e for e in (link.__cause__, link.__context__) if e and e not in chain]
    return error


def _label(folder: WantedFolder) -> str:
    return f"folder {folder.prefix} of {folder.rank}"


def _reads(saved: SavedCheckpoint, recipe: Recipe, read_plan: ReadPlan) -> _Reads:
    """What `Loader._read` will read, under labels that sort in the order of its reads."""
    folders = {_label(f): all_of(saved.files_under(f.prefix, f.rank)) for f in recipe.folders}
    return {**folders, "tensors": read_plan.wanted()}


@dataclass
class Loader(Generic[R]):
    """One collective load, on the caller's thread. Rank 0 chooses, and all ranks read the same id.

    `judge` is collective, and may raise before anything has changed.
    `replaces_all` says that applying a checkpoint leaves nothing of one that was tried before.
    """

    context: Context
    collective: Collective
    selection: Selection
    plan: Callable[[SavedCheckpoint], R]
    judge: Callable[[R, SavedCheckpoint], None] = lambda recipe, saved: None
    in_place: bool = False
    replaces_all: bool = True
    _changed: set[str] = field(default_factory=set)
    #: The size of the tensors that the last plan made.
    _new_bytes: int = 0

    def run(self) -> tuple[Checkpoint, Any] | None:
        """The checkpoint and what its recipe gave, or None if storage answered and holds none."""
        try:
            return self._search()
        except BaseException as error:
            if not self._changed:
                raise
            note = "The objects are partly overwritten: do not train on them before a good resume."
            if not isinstance(error, Exception):
                logger.warning(note)
                raise
            if isinstance(error, CheckpointError) and isinstance(error, OSError) and error.errno:
                raise type(error)(error.errno, f"{error.strerror} {note}") from error
            if isinstance(error, CheckpointError):
                raise type(error)(f"{error} {note}") from error
            raise StateMismatchError(f"{type(error).__name__}: {error}. {note}") from error

    def _search(self) -> tuple[Checkpoint, Any] | None:
        progress = Progress(self.context.shows_bars)
        self.collective.follow(progress)
        candidates = self.selection.readable()
        opened: Opened | None = None

        def choose() -> tuple[int, str] | None:
            nonlocal opened
            opened = next(candidates, None)
            if opened is None and self._changed:
                url = self.context.run_url
                raise CheckpointNotFoundError(f"{url} was emptied while it was read.")
            return opened and (opened[0].number, opened[0].id)

        while True:
            with progress.phase("list"):
                choice = self.collective.decide(choose, tuple[int, str] | None)
            if choice is None:
                return None
            try:
                checkpoint, result = self._attempt(choice, opened, progress)
            except _FallBackError as fall_back:
                damage = _without_frames(fall_back.error)
            else:
                logger.info("Loaded %s (step %s)", checkpoint.path, checkpoint.step)
                return replace(checkpoint, stats=progress.stats()), result
            # The attempt's new tensors, such as all the state of a fresh optimizer, are held by
            # cycles. A device may have no room for the next attempt's beside them.
            if self._new_bytes > MIB or torch.cuda.is_initialized():
                gc.collect()
            self.selection.reject(choice[0], damage)

    def _attempt(
        self, choice: tuple[int, str], opened: Opened | None, progress: Progress
    ) -> tuple[Checkpoint, Any]:
        def open_index() -> tuple[Opened, SavedCheckpoint]:
            own = opened or self.selection.find(*choice).open()
            if own[0].id != choice[1]:
                raise CheckpointNotFoundError(f"{own[0].path} is another checkpoint here")
            alone = self.collective.size == 1
            reader = self.context.transfer.reader(own[1], progress, share=not alone, peers=peers)
            reader.ranks = self.collective.size
            return own, SavedCheckpoint(reader, alone=alone)

        def together(work: Callable[[], T]) -> T:
            return self._together(choice, peers.reading(work) if peers else work)

        def announced(work: Callable[[], tuple[T, _Reads]]) -> T:
            """The result of `work`, which also says what this rank will read next."""
            result, reads = together(work)
            if peers:
                peers.plan(reads)
            return result

        def match() -> tuple[R, _Reads]:
            recipe = self.plan(saved)
            made = (target for target in recipe.targets if not target.is_live)
            self._new_bytes = sum(block.nbytes for target in made for _, block in target.blocks)
            ranks = sections_for(saved, recipe.targets) if peers else []
            return recipe, {"sections": saved.reader.unread_sections(ranks)}

        def locate() -> tuple[ReadPlan, _Reads]:
            read_plan = ReadPlan(saved, recipe.targets)
            if replicas[0].spread and not replicas[0].is_joined_whole:
                # Nodes were lost. Whether that matters is known before any object has changed.
                reads = _reads(saved, recipe, read_plan).values()
                saved.reader.check_sizes([record for read in reads for record, _ in read])
            return read_plan, _reads(saved, recipe, read_plan) if peers else {}

        # Only the read stops at another rank's failure: a mismatch is each rank's own to raise.
        scope = CancelScope(self.collective.check)
        with ExitStack() as stack, ExitStack() as serving:
            with progress.phase("plan"):
                first = opened[1][0] if opened else None
                peers = serving.enter_context(self.peer_reads.open(choice[1], first, progress))
                # Apart, since a plan may hold collectives, which all ranks must reach or none.
                (checkpoint, replicas), saved = together(open_index)
                recipe = announced(match)
                read_plan = announced(locate)
                self.judge(recipe, saved)
                self._check_leftovers(recipe, checkpoint)
            with progress.phase("read"):
                folders = together(
                    lambda: scope.run(self._read, saved, recipe, read_plan, replicas[0], stack)
                )
                serving.close()
            with progress.phase("apply"):
                if self.in_place:
                    self._changed.add("all")
                result = recipe.apply(folders)
                if any(self.collective.gather(replicas[0] in saved.reader.damaged, bool)):
                    self.selection.note_repair(checkpoint.number)
                self.collective.decide(lambda: None, None)
        return checkpoint, result

    @cached_property
    def peer_reads(self) -> PeerReads:
        return PeerReads(self.context, self.collective)

    def _read(
        self,
        saved: SavedCheckpoint,
        recipe: R,
        read_plan: ReadPlan,
        replica: Replica,
        stack: ExitStack,
    ) -> dict[WantedFolder, Path]:
        folders = {}
        for wanted in sorted(recipe.folders, key=_label):
            folders[wanted] = stack.enter_context(replica.backend.temporary_folder())
            records = saved.files_under(wanted.prefix, wanted.rank)
            saved.reader.fetch(records, wanted.prefix, folders[wanted])
        try:
            read_plan.run()
        finally:
            if read_plan.started:
                self._changed.update(target.name for target in recipe.targets if target.is_live)
        return folders

    def _check_leftovers(self, recipe: R, checkpoint: Checkpoint) -> None:
        # On another world size, a per-rank object may be left as it is.
        if not self._changed or (
            self.replaces_all and checkpoint.world_size == self.collective.size
        ):
            return
        if left := self._changed - {target.name for target in recipe.targets}:
            raise StateMismatchError(
                f"{min(left)!r} holds values of a newer checkpoint that could not be read to its "
                f"end, and {checkpoint.path} has none to replace them. Build the objects anew, and "
                f"resume with number={checkpoint.number}."
            )

    def _together(self, choice: tuple[int, str], work: Callable[[], T]) -> T:
        """Run `work` on each rank. If any meets damage or a vanished checkpoint, all fall back."""
        own: CheckpointError | None = None
        try:
            result = work()
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            own = error
        report = None if own is None else (isinstance(own, CorruptCheckpointError), str(own))
        reports = self.collective.gather(report, tuple[bool, str] | None)
        verdict = self.collective.decide(
            lambda: self._verdict(choice, reports), tuple[bool, str] | None
        )
        if verdict is None:
            return result
        kind = CorruptCheckpointError if verdict[0] else CheckpointNotFoundError
        raise _FallBackError(own if isinstance(own, kind) else kind(verdict[1]))

    def _verdict(
        self, choice: tuple[int, str], reports: list[tuple[bool, str] | None]
    ) -> tuple[bool, str] | None:
        rank = next((rank for rank, report in enumerate(reports) if report is not None), None)
        if rank is None or (report := reports[rank]) is None:
            return None
        if rank and not report[0] and self._still_there(choice):
            raise CoordinationError(
                f"Rank 0 sees checkpoint {choice[0]}, but rank {rank} does not ({report[1]}). "
                "Their paths are not the same folder: use a shared file system or a bucket."
            )
        return report[0], f"rank {rank}: {report[1]}" if len(reports) > 1 else report[1]

    def _still_there(self, choice: tuple[int, str]) -> bool:
        try:
            return self.selection.find(*choice).open()[0].id == choice[1]
        except CheckpointNotFoundError:
            return False
