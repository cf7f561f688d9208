"""The commit of a node-local run: every node claims, takes its peer copies and publishes a part."""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

from msgspec import Struct, structs

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.link import PeerError
from ckptmgr.distributed.peers import Peers
from ckptmgr.errors import StorageError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.files import FileRecord, check_range
from ckptmgr.format.index import INDEX
from ckptmgr.format.manifest import PART, decode_manifest
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.nodes import peer_copies
from ckptmgr.pipeline.nodes.parts import FIRST, held_files, union
from ckptmgr.pipeline.nodes.run import NodeLocalRun
from ckptmgr.pipeline.save.commit import Commit, Committer, Full, Published, noting_full
from ckptmgr.pipeline.save.saver import Saver
from ckptmgr.storage.catalog.names import UNCONFIRMED
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.commit.claim import Claim
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.reuse import Previous, Reuse
from ckptmgr.storage.io.sources import MemorySource, Source
from ckptmgr.storage.run.space import dead_saves, make_room, with_room


class _Next(Struct):
    """Rank 0's plan for a commit. Its config counts, so that all nodes copy alike."""

    number: int
    id: str
    is_first: bool
    reuses: bool
    peer_copies: int


class PartCommitter(Committer):
    """The first rank of each node holds a claim there, under one number and one id.

    No node publishes before every file has all its copies. A part is published unconfirmed, each
    node confirms its own once all have published, and only then does the save return or prune.
    """

    _replicated: NodeLocalRun

    def __init__(self, context: Context, run: NodeLocalRun, *, prunes: bool = True) -> None:
        super().__init__(context, run, prunes=prunes)
        self._job, self._own = run.primary, run.primary.own
        self._root = cast(Path, self._backend.local_path)
        #: The claims that this rank gave up while others might still write. None before any save.
        self._left: set[int] | None = None
        self._is_first = False
        self._confirmed = -1

    def _reset(self) -> None:
        super()._reset()
        self._sender = peer_copies.Sender()
        #: The ranks whose files this one copies, and its links until the copies are done.
        self._senders: list[int] = []
        self._peers: Peers | None = None
        self._linked = ExitStack()

    def begin(self, collective: Collective, progress: Progress, cleanup: ExitStack) -> Commit:
        commit = Commit(collective, progress)
        collective.follow(progress)
        cleanup.callback(self._clean_up, commit)
        with progress.phase("claim"):
            self._replicated.meet(collective, thorough=False)
            plan, nodes = collective.decide(self._next, _Next), self._job.nodes
            commit.number, commit.checkpoint_id = plan.number, plan.id
            self._is_first = plan.is_first
            self._link(commit, plan.peer_copies)
            if collective.rank in self._job.leaders:
                self._claim_here(commit)
            if len(nodes) < collective.size:
                # The other ranks of a node wait for its claim.
                folders = self._job.gather(collective, commit.folder, str)
                node = nodes.of_rank[collective.rank]
                commit.folder = collective.decide(lambda: folders, list[str])[node]
            commit.reuse = Reuse(self._previous_here(progress) if plan.reuses else None)
        commit.begun = time.monotonic()
        return commit

    def write(self, commit: Commit, sources: Sequence[Source], *, reuse: bool = True) -> None:
        self._sender.remember(sources)
        super().write(commit, sources, reuse=reuse)

    def _next(self) -> _Next:
        shown, config = self._job.catalog.shown, self._context.config
        number = max(shown.top + 1, self._replicated.above_mirrors())
        reuses = config.incremental and not self._damage.forbids_reuse
        return _Next(number, uuid.uuid4().hex, not shown.listed, reuses, config.peer_copies)

    def _link(self, commit: Commit, copies: int) -> None:
        """Start to connect, which goes on while this rank writes its own files."""
        self._unlink()
        collective, nodes = commit.collective, self._job.nodes
        self._senders = peer_copies.senders_to(collective.rank, nodes, copies)
        if copies and len(nodes) > 1:
            timeout, name = self._context.config.request_timeout, f"copies.{commit.checkpoint_id}"
            self._peers = Peers(collective, self._sender.services, timeout, name)
            self._linked.enter_context(self._peers)
            for rank in self._senders:
                self._peers.dial(rank)

    def _unlink(self) -> None:
        """Close the links, and let go of the sources."""
        self._linked.close()
        self._peers, self._sender = None, peer_copies.Sender()

    def _claim_here(self, commit: Commit) -> None:
        own = self._own
        # A disk of one job, perhaps in memory, cannot wait for the claims of killed saves to age.
        if dead := dead_saves(own) if self._left is None else self._left:
            own.gc(dead=dead)
        self._left = set()
        take = partial(own.claim, commit.checkpoint_id, at_least=commit.number)
        commit.claim = claim = with_room(own, take, partial(make_room, own))
        claim.manifest_name, commit.folder = PART, claim.folder
        if claim.number != commit.number:
            raise StorageError(
                f"Another job writes to {own.backend.url}. A node-local run has one writer: stop "
                "the other job, or give each a path of its own"
            )

    def _previous_here(self, progress: Progress) -> Previous | None:
        if (last := self._last) is not None:
            # A resume records damage for the job; `verify`, `load` and an upload, for this node.
            files = self._own.catalog.damage.intact(last.folder, last.files)
            return structs.replace(last, files=self._damage.intact(last.folder, files))
        replica: Replica | None = self._own.previous()
        if replica is None:
            return None
        files = held_files(self._context.transfer, replica, progress)
        return Previous(replica.folder, replica.manifest.id, files)

    def _publish(self, commit: Commit, claim: Claim, data: bytes, sizes: dict[str, int]) -> str:
        """Rank 0 only offers the index. The nodes publish in `_complete`."""
        if len(self._job.nodes) > 1:
            index = self._backend.read(f"{commit.folder}/{INDEX}", 0, sizes[INDEX])
            commit.collective.kv_store.put(INDEX, index)
        return ""

    def _complete(self, commit: Commit, answer: Published | Full) -> Published | Full:
        if not isinstance(answer, Full):
            with commit.progress.phase("peer_copies"), self._linked:
                sizes = self._copy_to_peers(commit, answer[0])
            if not isinstance(sizes, Full):
                with commit.progress.phase("commit"):
                    return answer[0], self._publish_parts(commit, answer[0], sizes)
            answer = sizes
        if commit.claim is not None:
            commit.claim.abandon()
            make_room(self._own)
        if answer.has_room and self._prunes:
            self._replicated.survey(commit.collective, 0)
            self._job.lead(commit.collective, self._replicated.prune_for_room)
        return answer

    def _make_room(self, commit: Commit, rank: int, error: str) -> Full:
        """Each node makes its own room, in `_complete`."""
        return Full(commit.may_retry, f"rank {rank} failed in save: StorageError: {error}", "")

    def _copy_to_peers(self, commit: Commit, data: bytes) -> dict[str, int] | Full:
        """Collective. Gives a node's first rank the sizes of all files that its part must have."""
        collective, nodes = commit.collective, self._job.nodes
        index = decode_manifest(data, self._backend.url).index
        own = [record for record in commit.files if record.name != INDEX]
        self._sender.offer(own, self._root / commit.folder)
        with noting_full(commit):
            store, discard = partial(self._store, commit), partial(self._discard, commit)
            for rank in self._senders:
                try:
                    peer_copies.receive(cast(Peers, self._peers), rank, store, discard)
                except PeerError as error:
                    collective.fail(error)
            if commit.claim is not None:
                self._add_index_and_marker(commit, index)
        mine = commit.sizes, str(commit.full or "")
        reports = collective.gather(mine, tuple[dict[str, int], str])

        def judge() -> Full | None:
            if full := next(((rank, why) for rank, (_, why) in enumerate(reports) if why), None):
                return self._make_room(commit, *full)
            parts = {ranks[0]: union(reports[rank][0] for rank in ranks) for ranks in nodes.ranks}
            collective.share_out([parts.get(rank, {}) for rank in range(collective.size)])
            return None

        answer: Full | None = collective.decide(judge, Full | None)
        if collective.rank == 0 and len(nodes) > 1:
            collective.kv_store.delete(INDEX, index.size)
        return answer or cast(dict[str, int], collective.own_share(dict[str, int]))

    def _store(self, commit: Commit, sources: Sequence[Source]) -> Sequence[FileRecord]:
        before = len(commit.files)
        self.write(commit, sources)
        return commit.files[before:]

    def _discard(self, commit: Commit, name: str) -> None:
        commit.files = [record for record in commit.files if record.name != name]
        self._backend.remove(f"{commit.folder}/{name}")

    def _add_index_and_marker(self, commit: Commit, index: FileRecord) -> None:
        if commit.collective.rank != 0:
            (data,) = commit.collective.kv_store.get([INDEX])
            check_range(index, 0, index.size, data, "rank 0")
            self.write(commit, [MemorySource(INDEX, data)], reuse=False)
        marker = FIRST if self._is_first else b""
        self._backend.write(f"{commit.folder}/{UNCONFIRMED}", marker, parents=False)

    def _publish_parts(self, commit: Commit, data: bytes, sizes: dict[str, int]) -> str:
        collective = commit.collective
        final = self._job.catalog.layout.final(commit.number)
        if commit.claim is not None:
            commit.claim.publish(data, sizes)
        collective.gather(None, None)
        # Only a rule has a use for the state of the older parts.
        since = 0 if self._replicated.rule is not None else self._confirmed + 1
        since = collective.decide(lambda: since, int)
        if commit.claim is not None:
            self._backend.remove(f"{final}/{UNCONFIRMED}")
        self._replicated.survey(collective, since)
        collective.decide(lambda: None, None)
        self._confirmed = commit.number
        self._job.catalog.supported[commit.checkpoint_id] = True
        return self._backend.url_of(final)

    def _committed(self, commit: Commit, saved: Checkpoint) -> None:
        with commit.progress.phase("prune"):
            tidy = partial(self._replicated.committed, saved, self._prunes)
            self._job.lead(commit.collective, tidy)

    def _clean_up(self, commit: Commit) -> None:
        self._unlink()
        if commit.is_published or commit.claim is None:
            return
        if len(self._job.nodes.ranks[self._job.nodes.of_rank[commit.collective.rank]]) == 1:
            commit.claim.abandon()
        else:
            commit.claim.leave()
            self._left = {commit.claim.number}


class PartSaver(Saver):
    """The one save path, with the commit of a node-local run."""

    def __init__(self, context: Context, run: NodeLocalRun) -> None:
        super().__init__(context, run)
        self._committer = PartCommitter(context, run)
