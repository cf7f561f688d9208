"""The commit of a node-local run: every node claims, takes its peer copies and publishes a part."""

import time
import uuid
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import cast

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
from ckptmgr.storage.io.sources import FileSource, MemorySource, Source, StoredSource
from ckptmgr.storage.run.space import dead_saves, make_room, with_room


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
        #: The sources of the commit under way that are in memory, for the peer copies.
        self._sources: dict[str, Source] = {}
        #: The claims that this rank gave up while others might still write. None before any save.
        self._left: set[int] | None = None
        self._is_first = False
        self._confirmed = -1

    def begin(self, collective: Collective, progress: Progress, cleanup: ExitStack) -> Commit:
        commit = Commit(collective, progress)
        collective.follow(progress)
        cleanup.callback(self._clean_up, commit)
        with progress.phase("claim"):
            self._replicated.meet(collective, thorough=False)
            commit.number, commit.checkpoint_id, self._is_first, reuses = collective.decide(
                self._next, tuple[int, str, bool, bool]
            )
            leaders = self._job.leaders
            if collective.rank in leaders:
                self._claim_here(commit)
            folders = self._job.gather(collective, commit.folder, str)
            node = self._job.nodes.of_rank[collective.rank]
            commit.folder = collective.decide(lambda: folders, list[str])[node]
            commit.reuse = Reuse(self._previous_here(progress) if reuses else None)
        commit.begun = time.monotonic()
        return commit

    def write(self, commit: Commit, sources: Sequence[Source], *, reuse: bool = True) -> None:
        self._sources |= {
            s.name: s for s in sources if not isinstance(s, FileSource | StoredSource)
        }
        super().write(commit, sources, reuse=reuse)

    def _next(self) -> tuple[int, str, bool, bool]:
        shown = self._job.catalog.shown
        number = max(shown.top + 1, self._replicated.above_mirrors())
        reuses = self._context.config.incremental and not self._damage.forbids_reuse
        return number, uuid.uuid4().hex, not shown.listed, reuses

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
        if self._last is not None:
            return self._last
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
            with commit.progress.phase("peer_copies"):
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
        collective, nodes, config = commit.collective, self._job.nodes, self._context.config
        index = decode_manifest(data, self._backend.url).index
        with ExitStack() as stack:
            senders = peer_copies.senders_to(collective.rank, nodes, config.peer_copies)
            if config.peer_copies and len(nodes) > 1:
                own = [record for record in commit.files if record.name != INDEX]
                sender = peer_copies.Sender(own, self._sources, self._root / commit.folder)
                name = f"copies.{commit.checkpoint_id}"
                peers = Peers(collective, sender.services, config.request_timeout, name)
                stack.enter_context(peers)
            with noting_full(commit):
                for rank in senders:
                    store, discard = partial(self._store, commit), partial(self._discard, commit)
                    try:
                        peer_copies.receive(peers, rank, store, discard)
                    except PeerError as error:
                        collective.fail(error)
                if commit.claim is not None:
                    self._add_index_and_marker(commit, index)
            mine = commit.sizes, str(commit.full or "")
            reports = collective.gather(mine, tuple[dict[str, int], str])
            full = next(((rank, why) for rank, (_, why) in enumerate(reports) if why), None)
            answer = collective.decide(lambda: full and self._make_room(commit, *full), Full | None)
        if collective.rank == 0 and len(nodes) > 1:
            collective.kv_store.delete(INDEX, index.size)
        if answer is not None:
            return answer
        parts = [union(reports[rank][0] for rank in ranks) for ranks in nodes.ranks if reports]
        shares = [
            parts[node] if nodes.ranks[node][0] == rank else {}
            for rank, node in enumerate(nodes.of_rank)
            if parts
        ]
        return collective.scatter(shares, dict[str, int])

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
        self._sources = {}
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
