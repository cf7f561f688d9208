"""Plans and runs one rank's part in the reads that the ranks of a resume have in common."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.link import PeerError
from ckptmgr.distributed.nodes import Nodes
from ckptmgr.distributed.peers import Handler, Peers
from ckptmgr.format.files import FileRecord
from ckptmgr.pipeline.load.peers import routes
from ckptmgr.pipeline.load.peers.holdings import (
    Extents,
    Groups,
    Holdings,
    PeerSource,
    Receiver,
    group_scans,
    scan,
    serve_file,
)
from ckptmgr.pipeline.load.peers.relay import Key, Relay
from ckptmgr.storage.io.block_sources import BlockSource
from ckptmgr.storage.io.budget import Budget, capacity_for
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.requests import (
    Blocks,
    ReadRequest,
    ReadRequests,
    Sink,
    cut_range,
    whole_block_ranges,
    without,
)
from ckptmgr.storage.io.resources import DRIVER_COPIES, IOResources
from ckptmgr_aio.buffers import copy_bytes

T = TypeVar("T")


class Terms(msgspec.Struct, array_like=True):
    """What rank 0 sets for one checkpoint."""

    piece_size: int
    #: Whether all nodes read one disk. Each node then reads for itself.
    shared_disk: bool
    #: The index, if it is large enough to be passed on like a shard.
    index: FileRecord | None = None


@dataclass(frozen=True)
class _Piece:
    key: Key
    record: FileRecord
    stop: int
    route: routes.Route

    def place(self) -> tuple[int, Key]:
        """Its place in the order of all ranks, which is random so that all nodes serve at once."""
        # A compressed file stays together: a frame that two pieces share waits in memory for both.
        start = 0 if self.record.is_compressed else self.key[2]
        return routes.lot(self.record.name, start), self.key


@dataclass
class _Read:
    """A read that is planned: its `blocks` are the `shared` pieces and the rest, `alone`."""

    blocks: Blocks
    shared: list[_Piece]
    alone: Blocks


class Session:
    """One rank's peer reads of one checkpoint: the `Sharing` of its reader. Entering is collective.

    Until the `with` block ends, this rank serves the files in `folders`, so the ranks must agree
    that all have finished before that. Any read can take blocks from another node's disk. A read
    that `plan` has announced also gets from another rank what both want.

    All ranks take shared pieces in one order, each a limited number at a time. So the first piece
    that is unfinished is under way on all its ranks: nobody waits forever, and memory is bounded.
    """

    def __init__(
        self,
        collective: Collective,
        nodes: Nodes,
        terms: Terms,
        folders: Sequence[Path],
        resources: IOResources,
        progress: Progress,
        name: str,
    ) -> None:
        self._collective, self._nodes, self._terms = collective, nodes, terms
        self._folders, self._resources = folders, resources
        self._node = nodes.of_rank[collective.rank]
        config = resources.config
        self._relay = Relay(config.request_timeout, lambda rank: rank in self._peers.hung_up)
        services: dict[str, Handler] = {
            "file": partial(serve_file, folders, resources),
            "piece": self._relay.serve_piece,
            "leave": self._relay.serve_leave,
        }
        self._peers: Peers = Peers(collective, services, config.request_timeout, name)
        # A piece takes a buffer to arrive in, one to be passed on, and the copies of a download.
        buffer = capacity_for(terms.piece_size)
        fit = resources.downloads.total // ((2 + DRIVER_COPIES) * buffer)
        self._window = max(min(fit, 2 * config.max_requests), 1)
        self._receiver = Receiver(self._peers, progress, resources)
        self._outgoing = Budget(self._window * buffer)
        self._holdings = Holdings([])
        self._reads: list[_Read] = []

    def __enter__(self) -> "Session":
        collective, leaders = self._collective, [ranks[0] for ranks in self._nodes.ranks]
        if not self._terms.shared_disk:
            own = scan(self._folders) if collective.rank in leaders else {}
            found = collective.gather(own, Extents)
            scans = [found[rank] for rank in leaders] if found else []
            self._holdings = Holdings(collective.decide(lambda: group_scans(scans), Groups))
        if index := self._terms.index:
            everyone = routes.Overlaps(
                {"index": {index.name: [(0, index.size, 0)]}}, {0: list(range(collective.size))}
            )
            self._expect({"index": {index: [(0, index.size)]}}, everyone)
        self._peers.__enter__()
        return self

    def __exit__(self, *error: object) -> None:
        self._peers.__exit__(*error)
        self._resources.downloads.trim(0)

    def plan(self, reads: Mapping[str, ReadRequests]) -> None:
        """Collective. Announce the next reads, by labels that are new.

        Each rank must make its reads in the order of their labels, within `reading`.
        """
        collective = self._collective
        blocks = {label: whole_block_ranges(reads[label]) for label in sorted(reads)}
        wants = {label: routes.to_announce(blocks[label], collective.size) for label in blocks}
        groups = collective.gather_distinct(wants, routes.Wants)
        found = routes.find_overlaps(groups)

        def same_for_all() -> routes.Overlaps | None:
            if len(found) == 1:
                return found[0]
            own = {rank: found[i] for i, (ranks, _) in enumerate(groups) for rank in ranks}
            collective.share_out([own[rank] for rank in sorted(own)])
            return None

        same = collective.decide(same_for_all, routes.Overlaps | None)
        self._expect(blocks, collective.own_share(routes.Overlaps) if same is None else same)

    def reading(self, work: Callable[[], T]) -> Callable[[], T]:
        """`work`, which makes the planned reads. If it leaves any, their other ranks are told."""

        def run() -> T:
            try:
                result = work()
            except Exception:
                self._leave()
                raise
            self._leave()
            return result

        return run

    def source(self, keep: Sink | None) -> BlockSource:
        return PeerSource(self._receiver, self._nodes, self._holdings, self._terms.piece_size, keep)

    def read(
        self,
        blocks: Blocks,
        sink: Sink,
        fetch: Callable[[ReadRequest], None],
        keep: Sink | None,
        limit: int,
    ) -> Blocks:
        wanted = {record: ranges for record, ranges in blocks.items() if ranges}
        if not self._reads or self._reads[0].blocks != wanted:
            return blocks
        read, turns = self._reads[0], threading.Semaphore(limit)

        def fetch_in_turn(request: ReadRequest) -> None:
            request.postponed = True  # The order is fixed, so it waits for another's download.
            with turns:
                fetch(request)

        jobs = [partial(self._move, piece, sink, fetch_in_turn, keep) for piece in read.shared]
        # A large checksum block exceeds a small `piece_size`, and no piece may wait for a buffer.
        largest = capacity_for(max(piece.stop - piece.key[2] for piece in read.shared))
        self._resources.run(jobs, max(min(self._window, self._outgoing.total // largest), 1))
        self._outgoing.trim(0)  # The rest of the read may use the whole budget.
        return self._reads.pop(0).alone

    def _expect(self, blocks: Mapping[str, Blocks], overlaps: routes.Overlaps) -> None:
        rank, node = self._collective.rank, self._node
        audiences = {
            n: routes.by_node(r, self._nodes.of_rank) for n, r in overlaps.audiences.items()
        }
        if self._terms.shared_disk:
            audiences = {number: {node: audience[node]} for number, audience in audiences.items()}
        offers = []
        for label, files in blocks.items():
            wanted = {record: ranges for record, ranges in files.items() if ranges}
            read = _Read(wanted, [], dict(wanted))
            for record in wanted:
                shared = overlaps.ranges.get(label, {}).get(record.name, [])
                read.alone[record] = without(wanted[record], [(a, b) for a, b, _ in shared])
                for first, last, audience in shared:
                    for start, stop in cut_range(
                        record, first, last, self._terms.piece_size, on_grid=True
                    ):
                        holders = self._holdings.with_all(record.name, start, stop)
                        lot = routes.lot(record.name, start)
                        route = routes.route(rank, node, audiences[audience], holders, lot)
                        read.shared.append(_Piece((label, record.name, start), record, stop, route))
            read.shared.sort(key=_Piece.place)
            offers += [piece.key for piece in read.shared if piece.route.children]
            if read.shared:
                self._reads.append(read)
        self._relay.expect(blocks, offers)

    def _move(
        self, piece: _Piece, sink: Sink, fetch: Callable[[ReadRequest], None], keep: Sink | None
    ) -> None:
        """Get a piece from its parent, or else from the sources, and hold it for its children."""
        start, route = piece.key[2], piece.route
        with ExitStack() as stack:
            copy = None
            if route.children:
                copy = stack.enter_context(self._outgoing.take(piece.stop - start))

            def take(record: FileRecord, offset: int, view: memoryview) -> None:
                if copy is not None:
                    copy_bytes(copy[offset - start : offset - start + len(view)], view)
                sink(record, offset, view)

            request = ReadRequest(piece.record, start, piece.stop, take)
            if route.parent is not None:
                self._receive(piece, route.parent, request, keep if route.enters else None)
            if request.missing:
                fetch(request)
            if copy is not None:
                self._relay.offer(piece.key, copy, route.children)

    def _receive(self, piece: _Piece, parent: int, request: ReadRequest, keep: Sink | None) -> None:
        start, stop = request.missing[0]
        try:
            with self._peers.open(parent, "piece") as channel:
                channel.send(piece.key)
                while channel.receive(bool):
                    pass
                with self._resources.downloads.take(stop - start) as buffer:
                    self._receiver.take(channel, request, (start, stop), buffer, keep)
        except PeerError as error:
            self._receiver.failed(parent, error)

    def _leave(self) -> None:
        reads, self._reads = self._reads, []
        if reads:
            self._relay.close()
        for parent in {piece.route.parent for read in reads for piece in read.shared}:
            if parent is not None:
                with suppress(PeerError), self._peers.open(parent, "leave", redial=True) as channel:
                    channel.receive(None)
