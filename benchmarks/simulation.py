"""The real planner and index for a 70B model under FSDP, with all ranks but two simulated.

Rank 0 and one other rank run the product's code on meta tensors. The messages of the rest are made
beforehand, and are encoded and decoded as they would be. No network and no store is timed.
"""

import time
import tracemalloc
from collections import deque
from types import SimpleNamespace

import msgspec
import torch
from msgspec.structs import replace
from xxhash import xxh3_128_digest

from benchmarks.harness import MIB
from ckptmgr import CheckpointConfig
from ckptmgr.format.files import BLOCK, DIGEST_SIZE, FileRecord
from ckptmgr.format.index import INDEX, Section, decode_index, decode_section
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.pipeline.save.agreement import Agreement
from ckptmgr.pipeline.save.commit import Commit
from ckptmgr.pipeline.save.indexing import Contribution, Save, write_index, write_section
from ckptmgr.pipeline.save.labels import Labels
from ckptmgr.pipeline.save.layout import Planner, describe
from ckptmgr.state.records import LocalTensor
from ckptmgr.storage.io.progress import Progress

_LAYER = [(8192,), (8192, 8192), (1024, 8192), (1024, 8192), (8192, 8192), (8192,)]
_LAYER += [(28672, 8192), (28672, 8192), (8192, 28672)]
SHAPES = [(128256, 8192), *80 * _LAYER, (8192,), (128256, 8192)]
OTHER = 5
pack, unpack = msgspec.msgpack.encode, msgspec.msgpack.decode


def tensors_of(rank, size):
    """Parameters and both moments cut by rows, and a replicated step for each parameter."""
    blocks, step = {}, torch.ones(())
    for shape in set(SHAPES):
        rows = -(-shape[0] // size)
        local = torch.empty(max(min(rows, shape[0] - rank * rows), 0), *shape[1:], device="meta")
        blocks[shape] = [((rank * rows, 0)[: len(shape)], local)] if len(local) else []
    found = []
    for i, shape in enumerate(SHAPES):
        key = f"layers.{i // 9}.block.{i % 9}.weight"
        for owner, leaf in (("model", ""), ("optimizer", "/exp_avg"), ("optimizer", "/exp_avg_sq")):
            found.append(
                LocalTensor(f"{owner}/{key}{leaf}", owner, "float32", shape, blocks[shape], step)
            )
        found.append(
            LocalTensor(f"optimizer/{key}/step", "optimizer", "float32", (), [((), step)], step)
        )
    return found


class Crowd:
    """What all ranks would send, and rank 0's answers, kept for the other rank to replay."""

    def __init__(self, size):
        self.size, self.variants, self.local_shards, self.answers = size, {}, [], deque()
        for rank in range(size):
            specs, local_shards = describe(tensors_of(rank, size))
            self.variants.setdefault(pack(specs), []).append(rank)
            self.local_shards.append(local_shards)


class Collective:
    id = "simulated"

    def __init__(self, crowd, rank):
        self.crowd, self.rank, self.size, self.messages = crowd, rank, crowd.size, 0

    def gather(self, message, kind):
        self.messages += 1 if self.rank else self.size - 1
        if self.rank:
            pack(message)
            return []
        sent = [message] * self.size
        if hasattr(message, "local_shards"):
            sent = [replace(message, local_shards=own) for own in self.crowd.local_shards]
        return [unpack(pack(each), type=kind) for each in sent]

    def offer(self, message):
        return xxh3_128_digest(pack(message))

    def distinct(self, digests, kind):
        return [(ranks, unpack(data, type=kind)) for data, ranks in self.crowd.variants.items()]

    def decide(self, decision, kind):
        self.messages += 1
        if self.rank:
            return unpack(self.crowd.answers.popleft(), type=kind)
        self.crowd.answers.append(pack(value := decision()))
        return value

    def share_out(self, messages):
        self.messages += self.size - 1
        self.crowd.shares = messages[0], [pack(message) for message in messages][OTHER]

    def own_share(self, kind):
        self.messages += bool(self.rank)
        return unpack(self.crowd.shares[1], type=kind) if self.rank else self.crowd.shares[0]


def record(name, size):
    return FileRecord(name, size, bytes(-(-size // BLOCK) * DIGEST_SIZE))


def save(collective, planner, tensors):
    """Plan and index one save. Gives the rank's section, its files and, on rank 0, the index."""
    layout = planner.lay_out(collective, tensors)
    captured = SimpleNamespace(per_rank={}, is_list=False)
    labels, sample = Labels(None, {}, {}), SimpleNamespace(saw_nan=False)
    state = Save(collective, None, labels, captured, Agreement({}, []), layout, None, sample)
    commit = Commit(collective, Progress(), files=[record(s.name, s.size) for s in layout.shards])
    written = []

    def write(commit, sources, reuse):
        written.append(bytearray(sources[0].size))
        sources[0].fill(memoryview(written[-1]), 0)
        commit.files.append(record(sources[0].name, sources[0].size))

    committer = SimpleNamespace(write=write)
    own = write_section(committer, commit, state)
    # Rank 0 alone writes the steps, so the others add nothing to the shared section.
    report = commit.sizes, Contribution(Section(), own.entry, own.requires)
    reports = collective.gather(report, tuple[dict[str, int], Contribution])
    if collective.rank:
        return bytes(written[0]), len(commit.files), None
    write_index(committer, commit, state, [own, *(other for _, other in reports[1:])])
    return bytes(written[0]), len(commit.files), bytes(written[1])


def resume(size, rank, tensors, index_bytes, section_bytes):
    """Find every piece that a rank needs on the same layout. Gives the index files that it read."""
    manifest = SimpleNamespace(
        world_size=size, index=record(INDEX, 0), nbytes=1 << 50, bytes_saved_by_compression=0
    )
    index, opened = decode_index(index_bytes, manifest, ""), {}

    def section(holder):
        if holder not in opened:
            opened[holder] = decode_section(section_bytes[holder], index, "")
        return opened[holder]

    reader = SimpleNamespace(index=lambda: index, section=section, manifest=manifest, url="")
    saved = SavedCheckpoint(reader, alone=False)
    for tensor in tensors:
        for offset, block in tensor.blocks:
            saved.locate(
                tensor.name, None, saved.tensor(tensor.name, None), (offset, tuple(block.shape))
            )
    return 1 + len(opened)


def run(crowd, measure):
    """`measure(what, rank, call, *args)` runs each stage on each of the two real ranks."""
    size, config, counts = crowd.size, CheckpointConfig(), {}
    ranks = {rank: (Planner(config, is_local=False), tensors_of(rank, size)) for rank in (0, OTHER)}
    for what in ("first save", "repeated save"):
        saved = {}
        for rank, (planner, tensors) in ranks.items():
            collective = Collective(crowd, rank)
            saved[rank] = measure(what, rank, save, collective, planner, tensors)
            counts[f"{what}, messages", rank] = collective.messages
    sections = {rank: section for rank, (section, _, _) in saved.items()}
    for rank, (_, tensors) in ranks.items():
        counts["files written", rank] = saved[rank][1]
        read = measure("resume", rank, resume, size, rank, tensors, saved[0][2], sections)
        counts["resume, index files read", rank] = read
        counts["resume, MiB of index read", rank] = (len(saved[0][2]) + len(sections[rank])) / MIB
    return counts


def simulate(size):
    crowd, found = Crowd(size), {}

    def seconds(what, rank, call, *args):
        start, result = time.perf_counter(), call(*args)
        found[f"{what}, seconds", rank] = time.perf_counter() - start
        return result

    def memory(what, rank, call, *args):
        tracemalloc.start()
        result = call(*args)
        found[f"{what}, peak MiB", rank] = tracemalloc.get_traced_memory()[1] / MIB
        tracemalloc.stop()
        return result

    counts = run(crowd, seconds)
    run(crowd, memory)
    return found | counts


def simulation(bench):
    found = {size: simulate(size) for size in (128, 1024)}
    columns = [(size, rank) for rank in (0, OTHER) for size in found]
    head = [f"{'another rank' if rank else 'rank 0'} of {size:,}" for size, rank in columns]
    rows = {
        what: [found[size][what, rank] for size, rank in columns] for what, _ in sorted(found[128])
    }
    bench.grid("Simulated", head, rows)
    seconds = found[1024]["repeated save, seconds", 0]
    bench.figure("Planning a repeated save on 1,024 ranks, simulated", seconds, " s", at_most=1)
