"""What each node has of a checkpoint on its own disk, and reads from those disks."""

import errno
import logging
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import starmap
from pathlib import Path

from ckptmgr.distributed.link import PeerError
from ckptmgr.distributed.nodes import Nodes
from ckptmgr.distributed.peers import Channel, Peers
from ckptmgr.format.files import name_problem, spans
from ckptmgr.storage.cache.entry import next_offset
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.requests import Range, ReadRequest, Sink, merged
from ckptmgr.storage.io.resources import SLACK, IOResources
from ckptmgr_aio.cancel import check_cancelled

log = logging.getLogger(__name__)

#: By file name, the ranges that have data.
Extents = dict[str, list[Range]]
#: Nodes, and what each of them has.
Groups = list[tuple[tuple[int, ...], Extents]]
NOTHING = memoryview(b"")


def scan(folders: Sequence[Path]) -> Extents:
    """What `folders` seem to hold. Only a read tells whether the bytes are sound."""
    found: Extents = {}
    for folder in folders:
        for parent, _, names in os.walk(folder):
            for path in (Path(parent, name) for name in names):
                if not name_problem(name := path.relative_to(folder).as_posix()):
                    found[name] = merged([*found.get(name, ()), *_extents(path)])
    return found


def _extents(path: Path) -> list[Range]:
    extents, stop = [], 0
    while (start := next_offset(path, stop, os.SEEK_DATA)) is not None:
        stop = next_offset(path, start, os.SEEK_HOLE) or 0
        if stop <= start:
            break
        extents.append((start, stop))
    return extents


def group_scans(by_node: Sequence[Extents]) -> Groups:
    """The scans of all nodes, with each file named once for all the nodes that have as much of it.

    Every rank gets this, and after one resume every node has every file of replicated state.
    """
    holders: dict[tuple[str, tuple[Range, ...]], list[int]] = {}
    for node, files in enumerate(by_node):
        for name, extents in files.items():
            holders.setdefault((name, tuple(extents)), []).append(node)
    groups: dict[tuple[int, ...], Extents] = {}
    for (name, ranges), nodes in holders.items():
        groups.setdefault(tuple(nodes), {})[name] = list(ranges)
    return list(groups.items())


class Holdings:
    """The scans of all nodes. Every rank has the same."""

    def __init__(self, groups: Groups) -> None:
        self._files: dict[str, list[tuple[tuple[int, ...], list[Range]]]] = {}
        for nodes, files in groups:
            for name, extents in files.items():
                self._files.setdefault(name, []).append((nodes, extents))

    def with_all(self, name: str, start: int, stop: int) -> list[int]:
        """The nodes that have all of a range."""
        return self._with(name, lambda first, last: first <= start and stop <= last)

    def with_some(self, name: str, start: int, stop: int) -> list[int]:
        """The nodes that have any of a range."""
        return self._with(name, lambda first, last: first < stop and start < last)

    def _with(self, name: str, serves: Callable[[int, int], bool]) -> list[int]:
        held = self._files.get(name, ())
        return sorted(node for nodes, has in held if any(starmap(serves, has)) for node in nodes)


def serve_file(folders: Sequence[Path], resources: IOResources, channel: Channel) -> None:
    """Send a range of the `nth` file here that has some of it, and then whether there are more."""
    name, start, stop, nth = channel.receive(tuple[str, int, int, int])
    if name_problem(name):
        raise OSError(errno.EINVAL, "not a file of a checkpoint", name)
    offsets = {f / name: next_offset(f / name, start, os.SEEK_DATA) for f in folders}
    paths = [path for path, at in offsets.items() if at is not None and at < stop]
    # The receiver has its buffer ready, so this loan never waits for another.
    with resources.chunks.take(stop - start + SLACK) as buffer:
        view = NOTHING
        if nth < len(paths):
            with suppress(OSError), resources.block_io.open(paths[nth]) as file:
                view = file.read(buffer, start, stop)
        channel.send_bytes(view)
    channel.send(nth + 1 < len(paths))


@dataclass
class Receiver:
    """Takes ranges from other ranks, and offers them to a request, which verifies them."""

    peers: Peers
    progress: Progress
    resources: IOResources
    _warned: set[int] = field(default_factory=set)

    def take(
        self,
        channel: Channel,
        request: ReadRequest,
        part: Range,
        buffer: memoryview,
        keep: Sink | None,
    ) -> None:
        """Receive `part` of the request. The other rank sends no bytes if it has none."""
        if view := channel.receive_bytes(buffer):
            good = request.offer(*part, view, f"rank {channel.rank}", keep)
            self.progress.count("from_peers", good)
            # It must not be taken for damage in a copy that is tried later.
            request.damage = None

    def failed(self, rank: int, error: PeerError) -> None:
        """Warn once for each rank, unless the failure only follows from a cancellation."""
        check_cancelled()
        if rank not in self._warned:
            self._warned.add(rank)
            log.warning("%s. Reading its blocks from elsewhere.", str(error).rstrip("."))


@dataclass(frozen=True)
class PeerSource:
    """The `BlockSource` of the other nodes' disks. `keep` gets the blocks that pass their check."""

    receiver: Receiver
    nodes: Nodes
    holdings: Holdings
    piece_size: int
    keep: Sink | None
    replica = None

    def fetch(self, request: ReadRequest) -> None:
        peers, nodes = self.receiver.peers, self.nodes
        own = nodes.of_rank[peers.rank]
        start, stop = request.missing[0][0], request.missing[-1][1]
        holders = set(self.holdings.with_some(request.record.name, start, stop)) - {own}
        for node in sorted(holders, key=lambda node: (node - own) % len(nodes)):
            # Any rank of a node can read its disk. The first choice spreads the load.
            ranks, first = nodes.ranks[node], nodes.ranks[own].index(peers.rank)
            for rank in (ranks[(first + i) % len(ranks)] for i in range(min(len(ranks), 2))):
                if self._fetch_from(rank, request):
                    break

    def _fetch_from(self, rank: int, request: ReadRequest) -> bool:
        """Whether `rank` answered."""
        receiver, record = self.receiver, request.record
        nth, more = 0, True
        try:
            while more and request.missing:
                more = False
                for missing in request.missing:
                    for start, stop in spans(record, *missing, self.piece_size):
                        check_cancelled()
                        with (
                            receiver.resources.downloads.take(stop - start) as buffer,
                            receiver.peers.open(rank, "file") as channel,
                        ):
                            channel.send((record.name, start, stop, nth))
                            receiver.take(channel, request, (start, stop), buffer, self.keep)
                            more |= channel.receive(bool)
                nth += 1
        except PeerError as error:
            receiver.failed(rank, error)
            return False
        return True
