"""Copies each rank's files of a save to the next nodes, before any node publishes."""

import mmap
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from pathlib import Path
from queue import Empty, SimpleQueue

from ckptmgr.config import MIB
from ckptmgr.distributed.nodes import Nodes
from ckptmgr.distributed.peers import Channel, Handler, Peers
from ckptmgr.errors import StorageError
from ckptmgr.format.files import FileRecord
from ckptmgr.storage.io.sources import FileSource, Source, StoredSource, bytes_of, steps
from ckptmgr_aio.cancel import POLL_SECONDS, check_cancelled

# One piece is on its way while the sender fills the next.
_PIECE = 4 * MIB


def senders_to(rank: int, nodes: Nodes, copies: int) -> list[int]:
    """The ranks whose files `rank` keeps a copy of. They are on the `copies` nodes before its."""
    node = nodes.of_rank[rank]
    ours = nodes.ranks[node]
    before = [nodes.ranks[node - step] for step in range(1, min(copies, len(nodes) - 1) + 1)]
    return [sender for ranks in before for sender in ranks[ours.index(rank) :: len(ours)]]


class Sender:
    """Serves a rank's files of one commit: from memory where it can, or else from its disk."""

    def __init__(self) -> None:
        self._sources: dict[str, Source] = {}
        self._offered: Future[tuple[dict[str, FileRecord], Path]] = Future()
        # New memory for each request would cost a page fault for each page.
        self._buffers: SimpleQueue[memoryview] = SimpleQueue()

    @property
    def services(self) -> dict[str, Handler]:
        return {"list": self._list, "read": self._read}

    def remember(self, sources: Sequence[Source]) -> None:
        """Note those of the rank's `sources` that are in memory."""
        self._sources |= {
            s.name: s for s in sources if not isinstance(s, FileSource | StoredSource)
        }

    def offer(self, records: Sequence[FileRecord], folder: Path) -> None:
        """The rank has written all its files."""
        self._offered.set_result(({record.name: record for record in records}, folder))

    def _list(self, channel: Channel) -> None:
        # The other rank may have heard first that all have written.
        while not wait([self._offered], POLL_SECONDS).done:
            check_cancelled()
        channel.send([*self._offered.result()[0].values()])

    def _read(self, channel: Channel) -> None:
        name, start, stop, from_disk = channel.receive(tuple[str, int, int, bool])
        (records, folder), source = self._offered.result(), self._sources.get(name)
        if from_disk or source is None or source.size != records[name].size:
            source = FileSource(name, folder / name)
        try:
            buffer = self._buffers.get_nowait()
        except Empty:
            buffer = memoryview(mmap.mmap(-1, _PIECE))
        for at, end in steps(start, stop, _PIECE):
            check_cancelled()
            channel.send_bytes(bytes_of(source, at, end, buffer))
        self._buffers.put(buffer)


class _PeerFile(StoredSource):
    """Another rank's file. Its record lets an unchanged one be linked, with no byte sent.

    The bytes go straight to the writer. That hashes them, and `receive` compares the checksums.
    """

    def __init__(self, record: FileRecord, peers: Peers, rank: int, from_disk: bool) -> None:
        super().__init__(record, lambda wanted, sink: None, is_remote=True)
        self._peers, self._rank, self._from_disk = peers, rank, from_disk

    def fill(self, view: memoryview, offset: int) -> None:
        if not view:
            return
        with self._peers.open(self._rank, "read") as channel:
            channel.send((self.name, offset, offset + len(view), self._from_disk))
            for at, end in steps(0, len(view), _PIECE):
                channel.receive_bytes(view[at:end])


def receive(
    peers: Peers,
    sender: int,
    write: Callable[[Sequence[Source]], Sequence[FileRecord]],
    discard: Callable[[str], None],
) -> None:
    """Store a verified copy of the files of `sender`."""
    with peers.open(sender, "list") as channel:
        wanted: list[FileRecord] = channel.receive(list[FileRecord])
    # The sender's memory may have changed since it wrote its own copy, but not that copy.
    for from_disk in (False, True):
        stored = write([_PeerFile(record, peers, sender, from_disk) for record in wanted])
        wanted = [w for w, got in zip(wanted, stored, strict=True) if got.sums != w.sums]
        if not wanted:
            return
        for record in wanted:
            discard(record.name)
    raise StorageError(
        f"The copy of {wanted[0].name} from rank {sender} has failed its checksums twice, so "
        "nothing was committed. Check that node's disk and the network, and that all ranks have "
        "the same config"
    )
