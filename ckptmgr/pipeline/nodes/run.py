"""A node-local run, as the manager's collective verbs see it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import msgspec

from ckptmgr.config import CheckpointConfig
from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.nodes import Nodes, find_nodes
from ckptmgr.distributed.world import find_world
from ckptmgr.errors import ConfigError, CorruptCheckpointError, StorageError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.nodes.catalog import Survey
from ckptmgr.pipeline.nodes.job import JobRun
from ckptmgr.pipeline.nodes.parts import held_files, own_part
from ckptmgr.pipeline.nodes.uploads import Uploads
from ckptmgr.pipeline.save.rollback import require_one_number
from ckptmgr.retention import Rule, as_number
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import Location
from ckptmgr.storage.catalog.selection import Selection
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.replication.mirror import Mirror
from ckptmgr.storage.replication.primary import Primary
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr.storage.run.run import Checkpoints, Run

logger = logging.getLogger(__name__)


class NodeLocalRun(ReplicatedRun):
    """Its primary is the parts of all nodes, as rank 0 last surveyed them.

    So choosing, histories, retention and the mirrors' passes are those of any run. `own` is this
    node's folder with the mirrors, for the verbs that only read.
    """

    primary: JobRun

    def __init__(self, own: ReplicatedRun, context: Context, path: Location, **where: Any) -> None:
        backend = own.primary.backend
        if backend.local_path is None or not backend.renames:
            raise ConfigError(
                f"With node_local=True the path is a folder on each node's own disk, or in "
                f"/dev/shm, and not {backend.url}. Put a remote store among the mirrors"
            )
        self.own, self._context, self._root = own, context, backend.local_path
        self._uploads = Uploads(context.config, self._wait_quietly)
        #: The id of the call that found the nodes, and whether they were surveyed since.
        self._found: str | None = None
        self._is_surveyed = False
        super().__init__(path, **where)
        context.node_local = self

    @property
    def nodes(self) -> Nodes:
        return self.primary.nodes

    def folders_of(self, checkpoint_id: str) -> list[Path]:
        """Where this node has files of the checkpoint, to serve to the others."""
        catalog = self.primary.catalog
        parts = (*catalog.shown.listed.values(), *catalog.shown.hidden)
        return [
            self._root / catalog.layout.final(part.number)
            for part in parts
            if part.id == checkpoint_id and own_part(catalog.own, part.number, part.id)
        ]

    def meet(self, collective: Collective, *, thorough: bool = True) -> None:
        """Collective. Know the nodes, and on rank 0 what they hold: their numbers, at least."""
        found = collective.gather((self._found, self._is_surveyed), tuple[str | None, bool])
        is_known, is_surveyed = collective.decide(
            lambda: (len(set(found)) == 1 and found[0][0] is not None, all(s for _, s in found)),
            tuple[bool, bool],
        )
        if not is_known or len(self.nodes.of_rank) != collective.size:
            self._uploads.stop()
            self.primary.nodes = find_nodes(collective, self._root)
            self._found, is_surveyed = collective.id, False
            world = find_world(self._context.process_group)
            self._uploads.start(world, self.primary.leaders, collective.id)
        self.survey(collective, 0 if thorough or not is_surveyed else None)

    def survey(self, collective: Collective, since: int | None) -> None:
        self._fan_out.note_losing(self.primary.take_survey(collective, since))
        self._is_surveyed = True

    def select_for_resume(self, number: int | Checkpoint | None) -> Selection:
        with self._context.collective("resume") as collective:
            self.meet(collective)
            catalog = self.primary.catalog
            catalog.show(collective.decide(lambda: catalog.shown, Survey))
        if collective.rank == 0 and not (catalog.shown.listed or self.runs[1:]):
            logger.warning(
                "No node of this job has a checkpoint in %s, and there is no mirror. If this run "
                "has saved before, it did so on other nodes: restart on those",
                self._root,
            )
        return self.select(number)

    def verify(self, number: int | Checkpoint | None, progress: Progress) -> Checkpoint:
        """Check every byte that this node has of the checkpoint, and the mirrors' copies."""
        found = self.own.select(number).choose()
        for catalog, entry in found.entries.items():
            if not entry.exists:
                continue
            replica, transfer = entry.open(), self._context.transfer
            if not replica.is_part:
                transfer.reader([replica], progress).verify()
                continue
            catalog.damage.forget(entry.number, replica.folder)
            held_files(transfer, replica, progress, verify=True)
            if damaged := sorted(catalog.damage.files_in(replica.folder)):
                raise CorruptCheckpointError(f"{entry.path}/{damaged[0]} is damaged on this node")
        return found.open()[0]

    def prune(
        self, keep: Rule | int | None = None, dry_run: bool = False, verify: bool = False
    ) -> Checkpoints:
        with self._together("prune") as collective:
            prune = super().prune
            data = self.primary.lead(collective, lambda: _encode(prune(keep, dry_run, verify)))
        return _decode(data)

    def delete(self, number: int | Checkpoint) -> None:
        self._on_all("delete", super().delete, number)

    def pin(self, number: int | Checkpoint) -> None:
        self._on_all("pin", super().pin, number)

    def unpin(self, number: int | Checkpoint) -> None:
        self._on_all("unpin", super().unpin, number)

    def prune_for_room(self) -> None:
        """On rank 0, within `lead`: apply the rule to the nodes alone."""
        catalog = self.primary.catalog
        with self._held() as held:
            spare, branches = held, self.lineage.branches(catalog)
            if self.primary.prune(self.rule, True, spare=spare, branches=branches):
                self.primary.prune(self.rule, False, True, spare=spare, branches=branches)

    def follow_wait(self) -> None:
        self._uploads.wait()

    def wait_until_idle(self) -> bool:
        """The uploads need every node, so none may leave before the newest has gone."""
        if self._context.leads:
            self._wait_quietly()
        self.follow_wait()
        return True

    def at_exit(self) -> None:
        self._uploads.stop()

    def close(self) -> None:
        self._found = None
        super().close()
        self._uploads.stop()
        self.own.close()

    def _open_primary(self, backend: Backend, prefix: str, config: CheckpointConfig) -> Run:
        return JobRun(self.own.primary, lambda: self._context.transfer)

    def _open_mirror(self, primary: Primary, run: Run) -> Mirror:
        return Mirror(primary, run, lambda *to: self._uploads.copier(self.own.primary, *to))

    def _wait_quietly(self) -> None:
        # The mirror has warned, and rank 0's own `wait` raises.
        with suppress(StorageError):
            self.wait()

    @contextmanager
    def _held(self) -> Iterator[set[int]]:
        if self._mirrored is None:
            yield set()
        else:
            with self._mirrored.pruning() as held:
                yield held

    @contextmanager
    def _together(self, verb: str) -> Iterator[Collective]:
        with self._context.collective(verb) as collective:
            self.meet(collective)
            yield collective

    def _on_all(
        self, verb: str, act: Callable[[int | Checkpoint], None], asked: int | Checkpoint
    ) -> None:
        def checked() -> None:
            require_one_number(numbers, verb)
            act(asked)

        with self._together(verb) as collective:
            numbers = collective.gather(as_number(asked), int)
            self.primary.lead(collective, checked)


def _encode(checkpoints: Sequence[Checkpoint]) -> bytes:
    # Only JSON holds every integer of the metadata, and only msgpack a metric that is NaN.
    pairs = [(replace(c, metadata={}), msgspec.json.encode(c.metadata)) for c in checkpoints]
    return msgspec.msgpack.encode(pairs)


def _decode(data: bytes) -> Checkpoints:
    pairs = msgspec.msgpack.decode(data, type=list[tuple[Checkpoint, bytes]])
    return [replace(c, metadata=cast(Any, msgspec.json.decode(text))) for c, text in pairs]
