"""The one step that compresses a shard, between its source and a writer.

A writer must know a file's size before it starts, so the stored bytes are made whole in memory.
From there on they are a file like any other.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ckptmgr.format.frames import FRAME, Frames, pack_lengths
from ckptmgr.storage.io.resources import IOResources
from ckptmgr.storage.io.sources import Digests, MemorySource, Source, bytes_of, steps
from ckptmgr_aio.cancel import check_cancelled

Encode = Callable[[memoryview, bytes, memoryview], tuple[list[int], bytes]]


class CompressedSource:
    """A shard that is to be stored compressed. As a source it gives the plain bytes.

    `widths` has the element size for each frame, and `encode` is that of `pipeline.codec`.
    """

    def __init__(self, plain: Source, widths: bytes, encode: Encode) -> None:
        self.name, self.size, self.memory = plain.name, plain.size, plain.memory
        self.plain, self.widths, self.encode = plain, widths, encode

    def fill(self, view: memoryview, offset: int) -> None:
        self.plain.fill(view, offset)


@contextmanager
def compressed(resources: IOResources, source: CompressedSource) -> Iterator[tuple[Source, Frames]]:
    """The file to store for `source`, valid within the block, and the table of its frames."""
    digests = Digests(source)
    lengths: list[int] = []
    widths, end, step = bytearray(), 0, resources.coding_step
    with resources.compressed.take(source.size) as stored:
        with resources.coders.take(step, extra=2 * step) as buffer:
            for start, stop in steps(0, source.size, step):
                check_cancelled()
                view = bytes_of(source, start, stop, buffer)
                digests.add(view, start)
                wanted = source.widths[start // FRAME : -(-stop // FRAME)]
                new, used = source.encode(view, wanted, stored[end:])
                lengths += new
                widths += used
                end += sum(new)
        plain = digests.record()
        frames = Frames(plain.size, plain.block, plain.sums, pack_lengths(lengths), bytes(widths))
        yield MemorySource(source.name, stored[:end]), frames
