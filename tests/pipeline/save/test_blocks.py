"""Shards of large tensors have large checksum blocks, and readers of a part pay little for it."""

import json
import sys
import threading
from collections import Counter
from math import prod
from pathlib import Path

import pytest
import torch
from xxhash import xxh3_128_digest

from ckptmgr import CheckpointManager, CorruptCheckpointError
from ckptmgr.format import files
from ckptmgr.format.boxes import byte_ranges, intersect, whole
from ckptmgr.format.files import BLOCK, LARGE_BLOCK, block_sums
from ckptmgr.pipeline.save.packing import Scope, WriteItem, pack

MIB = 1 << 20


def shards_of(shapes, shard_size):
    items = [WriteItem(i, f"m/{i}", "float32", s, whole(s)) for i, s in enumerate(shapes)]
    return pack({("m", Scope.EVERYWHERE, False, False): items}, 0, shard_size, Counter())


def share_read(shards, dim, rank, ranks, block=None):
    """The bytes in the blocks that one rank's cut touches, against the bytes of that cut."""
    read = needed = 0
    for shard in shards:
        size, touched = block or shard.block, set()
        for item, start in zip(shard.items, shard.bounds, strict=False):
            offset, shape = [0] * len(item.shape), [*item.shape]
            d = min(dim, len(shape) - 1)
            offset[d] = shape[d] * rank // ranks
            shape[d] = shape[d] * (rank + 1) // ranks - offset[d]
            if part := intersect(item.box, (tuple(offset), tuple(shape))):
                within = tuple(a - b for a, b in zip(part[0], item.box[0], strict=True)), part[1]
                needed += 4 * prod(part[1])
                for first, last in byte_ranges(item.box[1], within, 4, gap=BLOCK):
                    touched.update(range((start + first) // size, -(-(start + last) // size)))
        read += sum(min(size, shard.size - at * size) for at in touched)
    return read / needed


LLAMA = [(32000, 4096), *4 * [(4096, 4096)], (4096,), (11008, 4096), (4096, 11008), (4096,)]


@pytest.mark.parametrize("shard_size", [32 * MIB, 256 * MIB])
def test_a_cut_by_rows_reads_little_beyond_its_need(shard_size):
    shards = shards_of(LLAMA, shard_size)
    large = sum(shard.size for shard in shards if shard.block == LARGE_BLOCK)
    assert large > sum(shard.size for shard in shards) / 2
    for ranks in (2, 3, 8, 16):
        assert max(share_read(shards, 0, rank, ranks) for rank in range(ranks)) <= 1.2


@pytest.mark.parametrize("shape", [(4096, 11008), (256, 1 << 19), (16, 4096, 1024), (3, 1 << 25)])
def test_a_cut_by_columns_reads_no_more_than_it_may_or_than_small_blocks_would(shape):
    shards = shards_of([shape], 256 * MIB)
    for ranks in (2, 4, 16):
        allowed = max(1.2, 1.02 * share_read(shards, 1, 1, ranks, BLOCK))
        assert share_read(shards, 1, 1, ranks) <= allowed


def test_the_large_blocks_around_a_megabyte_are_less_than_two():
    assert (10**6 // LARGE_BLOCK + 2) * LARGE_BLOCK <= 2 * 10**6


def test_hashing_stops_giving_up_a_gil_that_is_slow_to_come_back(monkeypatch):
    data = memoryview(torch.rand(MIB + 77).numpy()).cast("B")
    blocks = [data[at : at + LARGE_BLOCK] for at in range(0, len(data), LARGE_BLOCK)]
    handed_over = []

    def slow_to_return(view):
        handed_over.append(threading.Event().wait(2 * sys.getswitchinterval()))
        return xxh3_128_digest(view)

    monkeypatch.setattr(files, "xxh3_128_digest", slow_to_return)
    assert block_sums(data, LARGE_BLOCK) == b"".join(map(xxh3_128_digest, blocks))
    assert len(handed_over) == 1


@pytest.mark.parametrize(
    ("config", "block"),
    [
        ({}, LARGE_BLOCK),
        ({"memory_budget": 9 * MIB + BLOCK, "writer": {"io_buffer_size": 2 * MIB}}, LARGE_BLOCK),
        ({"aio": {"block_size": MIB + BLOCK}}, BLOCK),
    ],
)
def test_large_blocks_are_saved_reused_mirrored_and_verified(tmp_path, memory_store, config, block):
    state = {"w": torch.arange(16 * MIB + 5, dtype=torch.int32)}
    options = {"config": config, "mirrors": [memory_store.url], "cache_dir": False}
    with CheckpointManager(tmp_path, **options) as manager:
        manager.save(state)
        saved = manager.save_async(state).result()
    assert saved.stats.bytes_reused >= state["w"].nbytes
    records = json.loads(Path(saved.path, "index.json").read_text())["shared"]["files"]
    assert {record["block"] for record in records} == {block}
    small = {"memory_budget": MIB}
    mirrored = CheckpointManager(memory_store.url, config=small, cache_dir=False).load()
    assert torch.equal(mirrored["w"], state["w"])
    with open(Path(saved.path, records[0]["name"]), "r+b") as file:
        file.seek(2 * LARGE_BLOCK - 1)
        file.write(b"\xff")
    with pytest.raises(CorruptCheckpointError, match=f"at byte {2 * LARGE_BLOCK - block}"):
        CheckpointManager(tmp_path).load(saved.number)
