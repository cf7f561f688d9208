"""Compresses and restores the frames of a shard. It needs no torch.

The bytes of a float are mostly noise, except the one with the exponent. So a frame is split into
planes, first every element's first byte, then every second, and each plane is one block of a zstd
frame: zstd gives it a code of its own, or keeps it as it is, or stores a run as one byte.

A call handles many frames. NumPy and zstd each get them all at once, and work without the GIL.
"""

import struct
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from math import gcd
from types import ModuleType
from typing import Any

import numpy as np

from ckptmgr.errors import ConfigError
from ckptmgr.format.frames import AS_IS, FRAME


class BadFrame(Exception):
    """Bytes that passed their checksum are not the frame that the index describes."""


def require_zstandard(who: str) -> ModuleType:
    """The library, or an error that says what to install. `who` is the subject of a sentence."""
    try:
        import zstandard
    except ImportError as error:
        raise ConfigError(
            f"{who} needs the package zstandard, which cannot be imported ({error}). "
            'Run pip install zstandard, or pip install ".[zstd]" in ckptmgr\'s source folder'
        ) from error
    return zstandard


def encode(plain: memoryview, widths: bytes, out: memoryview) -> tuple[list[int], bytes]:
    """Put the frames of `plain` at the start of `out`, and give their lengths and widths.

    A frame that does not shrink is stored as it is, so `out` needs no more room than `plain`.
    """
    lengths, used, end = [], bytearray(), 0
    for width, start, stop, size in _runs(widths, len(plain)):
        width = gcd(width, size)
        elements = np.frombuffer(plain[start:stop], np.uint8).reshape(-1, size // width, width)
        planes = np.ascontiguousarray(elements.transpose(0, 2, 1)).data.cast("B")
        frames = _compress([planes[at : at + size] for at in range(0, stop - start, size)], width)
        for at, frame in zip(range(start, stop, size), frames, strict=True):
            shrinks = len(frame) < size
            kept = frame if shrinks else plain[at : at + size]
            out[end : end + len(kept)] = kept
            end += len(kept)
            lengths.append(len(kept))
            used.append(width if shrinks else AS_IS)
    return lengths, bytes(used)


def decode(stored: memoryview, lengths: Sequence[int], widths: bytes, size: int) -> memoryview:
    """The `size` bytes that consecutive frames hold, in new memory. Raises `BadFrame`.

    The arguments have passed `frames_problem`. Nothing within `stored` sizes an allocation.
    """
    plain, starts = np.empty(size, np.uint8), list(accumulate(lengths, initial=0))
    for width, start, stop, each in _runs(widths, size):
        bounds = starts[start // FRAME : -(-stop // FRAME) + 1]
        if width == AS_IS:
            plain[start:stop] = np.frombuffer(stored[bounds[0] : bounds[-1]], np.uint8)
            continue
        planes = np.empty((len(bounds) - 1, width, each // width), np.uint8)
        flat = planes.data.cast("B")
        for i, frame in enumerate(_decompress([stored[a:b] for a, b in pairwise(bounds)], each)):
            flat[i * each : (i + 1) * each] = frame
        elements = plain[start:stop].reshape(-1, each // width, width)
        for plane in range(width):  # One assignment would loop innermost over `width`.
            elements[:, :, plane] = planes[:, plane]
    return plain.data


def _runs(widths: bytes, size: int) -> Iterator[tuple[int, int, int, int]]:
    """Consecutive frames that are alike: their width, start and stop, and the size of each."""
    whole, start = size // FRAME, 0
    for width, run in groupby(widths[:whole]):
        stop = start + len(list(run)) * FRAME
        yield width, start, stop, FRAME
        start = stop
    if start < size:
        yield widths[whole], start, size, size - start


def _compress(parts: list[memoryview], width: int) -> list[Any]:
    zstd = require_zstandard("Compression")
    # A block is at most the window, which makes it one plane. Floats hardly repeat, so zstd looks
    # for long matches only, and not hard: short ones cost time and would make the result larger.
    settings = zstd.ZstdCompressionParameters(
        strategy=zstd.STRATEGY_FAST,
        min_match=7,
        hash_log=6,
        window_log=(FRAME // width).bit_length() - 1,
        write_content_size=True,
    )
    compressor = zstd.ZstdCompressor(compression_params=settings)
    # A build against the system's libzstd lacks the calls for many frames.
    if "multi_compress_to_buffer" not in zstd.backend_features:
        return [compressor.compress(part) for part in parts]
    return _listed(compressor.multi_compress_to_buffer(parts))


def _decompress(frames: list[memoryview], size: int) -> list[Any]:
    zstd = require_zstandard("Compression")
    try:
        # zstd sizes its buffers by what a frame's header claims.
        if any(zstd.frame_content_size(frame) != size for frame in frames):
            raise BadFrame(f"it does not claim to hold {size} bytes")
        decompressor = zstd.ZstdDecompressor()
        if "multi_decompress_to_buffer" not in zstd.backend_features:
            return [decompressor.decompress(frame) for frame in frames]
        sizes = struct.pack("=Q", size) * len(frames)
        return _listed(decompressor.multi_decompress_to_buffer(frames, decompressed_sizes=sizes))
    except zstd.ZstdError as error:
        # Memory that ran out says nothing about the checkpoint.
        if "allocat" in str(error).lower():
            raise MemoryError(str(error)) from error
        raise BadFrame(str(error)) from None


def _listed(results: Any) -> list[Any]:
    return [results[i] for i in range(len(results))]
