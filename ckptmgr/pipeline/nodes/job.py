"""A run on the disks of all nodes. Rank 0 decides, and each node's first rank acts on its part."""

import logging
import threading
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import Any, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.nodes import Nodes
from ckptmgr.errors import CheckpointError, CheckpointNotFoundError, ConfigError, StorageError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.history import Spans
from ckptmgr.format.late_metrics import MetricsRecord
from ckptmgr.pipeline.nodes.catalog import JobCatalog, Survey
from ckptmgr.pipeline.nodes.parts import Inventory, held_files, own_part, take_inventory, union
from ckptmgr.retention import Rule, as_number, as_rule
from ckptmgr.storage.catalog.catalog import CatalogEntry
from ckptmgr.storage.catalog.ranking import Branches
from ckptmgr.storage.commit.removal import remove_checkpoint
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.transfer import Transfer
from ckptmgr.storage.run.pruning import Pruning
from ckptmgr.storage.run.run import Checkpoints, Run

logger = logging.getLogger(__name__)

T = TypeVar("T")

Verb = Literal["pin", "unpin", "remove", "verify", "score", "done"]
#: The number and the id of each checkpoint that an order is for.
Targets = list[tuple[int, str]]


class _Order(Struct):
    verb: Verb
    targets: Targets = []
    result: bytes = b""
    records: Sequence[MetricsRecord] = ()


class _Reply(Struct):
    """`sound` has the files that passed a "verify"."""

    error: str = ""
    sound: dict[str, int] = {}


_Replies = Sequence[_Reply]


class JobRun(Run):
    """The primary of a node-local run. `own` is this node's folder.

    Its verbs work on rank 0 and within `lead`, where the other ranks wait for its orders.
    """

    catalog: JobCatalog

    def __init__(self, own: Run, transfer: Callable[[], Transfer]) -> None:
        super().__init__(own.backend, own.prefix, own.config)
        self.catalog = JobCatalog(own.catalog)
        self.own = own
        self.nodes = Nodes([0])
        self._transfer = transfer
        self._leading: tuple[int, Collective] | None = None

    @property
    def leaders(self) -> Sequence[int]:
        """The first rank of each node. It alone claims, publishes and removes there."""
        return [ranks[0] for ranks in self.nodes.ranks]

    def gather(self, collective: Collective, message: T, kind: Any) -> Sequence[T]:
        """On rank 0, the message of each node's first rank."""
        messages = collective.gather(message, kind)
        return [messages[rank] for rank in self.leaders] if messages else []

    def take_survey(self, collective: Collective, since: int | None) -> Spans:
        """Collective. Rank 0 learns all parts from `since` on, and which branches lost."""
        leaders, inventory = self.leaders, Inventory(-1, [])
        if collective.rank in leaders:
            inventory = take_inventory(self.own.catalog, since)
        inventories = self.gather(collective, inventory, Inventory)
        return self.catalog.update(inventories, since) if collective.rank == 0 else {}

    def lead(self, collective: Collective, verb: Callable[[], bytes | None]) -> bytes:
        """Collective. Rank 0 calls `verb`, and every rank gets its result or its error."""
        if collective.rank != 0:
            while (order := collective.decide(partial(_Order, "done"), _Order)).verb != "done":
                self._obey(collective, order)
            return order.result
        self._leading = threading.get_ident(), collective
        try:
            done = partial(_Order, "done", result=verb() or b"")
        except CheckpointError as error:
            collective.decide(partial(_raise, error), _Order)
            raise
        finally:
            self._leading = None
        return collective.decide(done, _Order).result

    def prune(
        self,
        rule: Rule | int | None,
        dry_run: bool = False,
        verify: bool = False,
        *,
        spare: Collection[int] = (),
        progress: Progress | None = None,
        branches: Branches | None = None,
    ) -> Checkpoints:
        rule = as_rule(rule)
        if verify and rule is not None:
            self._verify_newest()
        entries = self._unwanted(rule, spare, branches)
        if not dry_run:
            self._remove(entries)
            self._share_metrics()
        return [entry.checkpoint for entry in entries if entry.checkpoint]

    def tidy(
        self,
        rule: Rule | None,
        committed: int | None,
        spare: Collection[int] = (),
        branches: Branches | None = None,
        must_wait: Callable[[CatalogEntry], bool] = lambda entry: False,
    ) -> None:
        """A mirror's thread reaches no other node, so what it held back goes at the next save."""
        if self._leading is not None and self._leading[0] == threading.get_ident():
            self._remove([e for e in self._unwanted(rule, spare, branches) if not must_wait(e)])
            self._share_metrics()

    def delete(self, number: int | Checkpoint) -> None:
        entry = self.catalog.look(as_number(number)).require(number)
        if entry.pinned:
            raise ConfigError(f"{entry.path} is pinned. Unpin it first")
        self._order("remove", [_target(entry)])
        self.catalog.forget([_target(entry)])

    def pin(self, number: int | Checkpoint) -> None:
        self._set_pin(number, True)

    def unpin(self, number: int | Checkpoint) -> None:
        self._set_pin(number, False)

    def add_records(self, entry: CatalogEntry, records: Sequence[MetricsRecord]) -> CatalogEntry:
        """A mirror's late metrics go into this node's part, which the next survey reads."""
        own = own_part(self.own.catalog, *_target(entry))
        if own is None or own.status != "ok":
            raise CheckpointNotFoundError(f"This node has no part of {entry.path}")
        self.own.add_records(own, records)
        return self.catalog.note_metrics(entry.number)

    def _unwanted(
        self, rule: Rule | None, spare: Collection[int], branches: Branches | None
    ) -> Sequence[CatalogEntry]:
        if rule is None:
            return []
        # The survey has seen the size of every file, which is the check of a thorough prune.
        return Pruning(self.catalog, rule, self.catalog.names(), spare, branches).after_commit(None)

    def _remove(self, entries: Sequence[CatalogEntry]) -> None:
        if targets := sorted({*map(_target, entries), *self.catalog.torn()}, reverse=True):
            self.catalog.forget(targets)
            self._order("remove", targets)
        for entry in entries:
            logger.info("Pruned %s", entry.path)
            self.catalog.emit("pruned", entry.checkpoint, f"Pruned {entry.path}")

    def _share_metrics(self) -> None:
        """Late metrics that only one node has would go with it, and the best would be pruned."""
        if parts := [part for part in self.catalog.shown.listed.values() if part.needs_records]:
            records = [record for part in parts for record in part.records]
            self._order("score", [(part.number, part.id) for part in parts], records)

    def _set_pin(self, asked: int | Checkpoint, pinned: bool) -> None:
        target = _target(self.catalog.look(as_number(asked)).require(asked))
        self._order("pin" if pinned else "unpin", [target])
        shown = self.catalog.shown
        parts = [
            replace(part, pinned=pinned) if (part.number, part.id) == target else part
            for part in (*shown.listed.values(), *shown.hidden)
        ]
        listed, hidden = parts[: len(shown.listed)], parts[len(shown.listed) :]
        self.catalog.show(Survey(shown.top, {part.number: part for part in listed}, hidden))

    def _verify_newest(self) -> None:
        """Read checkpoints from the newest down, until one is whole and has no NaN."""
        for number, entry in sorted(self.catalog.known.copy().items(), reverse=True):
            if entry.checkpoint is None or entry.partial:
                continue
            sound = union(reply.sound for reply in self._order("verify", [_target(entry)]))
            if sum(sound.values()) < entry.checkpoint.nbytes:
                why = f"No node has an intact copy of every file of {entry.path}"
                logger.warning("%s. It does not count towards the rule", why)
                self.catalog.note_damage(number, why)
            elif not entry.checkpoint.saw_nan:
                return

    def _order(
        self, verb: Verb, targets: Targets, records: Sequence[MetricsRecord] = ()
    ) -> _Replies:
        if self._leading is None:
            raise ConfigError(f"In a node-local run, every rank has to call {verb}")
        collective = self._leading[1]
        order = partial(_Order, verb, targets, records=records)
        replies = self._obey(collective, collective.decide(order, _Order))
        for rank, reply in zip(self.leaders, replies, strict=True):
            if reply.error:
                raise StorageError(f"The node of rank {rank} failed to {verb}: {reply.error}")
        return replies

    def _obey(self, collective: Collective, order: _Order) -> _Replies:
        leaders, reply = self.leaders, _Reply()
        for target in order.targets if collective.rank in leaders else ():
            try:
                if (entry := own_part(self.own.catalog, *target)) is not None:
                    reply.sound |= self._act(collective, order, entry)
            except CheckpointError as error:
                reply.error = str(error)
        return self.gather(collective, reply, _Reply)

    def _act(self, collective: Collective, order: _Order, entry: CatalogEntry) -> dict[str, int]:
        own, verb = self.own, order.verb
        if verb == "remove":
            if own.catalog.is_link(entry.number):
                raise ConfigError(f"{entry.path} is a symbolic link. Remove the link by hand")
            remove_checkpoint(own.catalog, entry, own.catalog.names())
        elif verb == "pin" and entry.replica is not None:
            own.pin(entry.number)
        elif verb == "unpin":
            own.unpin(entry.number)
        elif verb == "score" and entry.checkpoint is not None and entry.status == "ok":
            known, its_id = entry.late.records, entry.checkpoint.id
            if news := [r for r in order.records if r.id == its_id and r.call not in known]:
                own.add_records(entry, news)
        elif verb == "verify" and entry.replica is not None:
            collective.follow(progress := Progress())
            held = held_files(self._transfer(), entry.replica, progress, verify=True)
            return {record.name: record.size for record in held}
        return {}


def _target(entry: CatalogEntry) -> tuple[int, str]:
    return entry.number, entry.checkpoint.id if entry.checkpoint else ""


def _raise(error: Exception) -> _Order:
    raise error
