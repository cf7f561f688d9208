"""Gives the writer the codec for the shards that are to be compressed. Needs no torch."""

from ckptmgr.storage.io.compressing import CompressedSource
from ckptmgr.storage.io.sources import Source


def to_store(source: Source, widths: bytes) -> Source:
    """What the writer gets for a shard's `source`. `widths` are those of the `Shard`."""
    if not widths:
        return source
    from ckptmgr.pipeline.codec import encode  # A writer process starts faster without NumPy.

    return CompressedSource(source, widths, encode)
