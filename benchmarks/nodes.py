"""Four real ranks, as nodes with separate caches, resume replicated state with peer reads."""

import shutil
from functools import partial

import torch
import torch.distributed as dist
from xxhash import xxh3_64_intdigest

from benchmarks import states
from benchmarks.harness import MIB, extra_peak, race, ratio, timed
from ckptmgr import CheckpointManager
from tests.support import servers
from tests.support.processes import run_nodes

LINK_RATE = 100e6
BUDGET_MIB = 128
PEERS, ALONE = "peer reads", "peer_reads off, empty caches"


class Job:
    """One rank of a job whose state is replicated. Its methods are collective."""

    def __init__(self, folder, scale):
        torch.manual_seed(0)
        self._folder, self._state = folder, states.reference(scale)
        self._digests = self._digest()
        self.nbytes = states.nbytes(self._state)

    def save(self, url, **options):
        with CheckpointManager(url, **options, keep=1, config={"incremental": False}) as manager:
            manager.save({"state": self._state})

    def resume(self, url, **options):
        """The seconds until all ranks have resumed, and this rank's `Stats`."""
        torch._foreach_zero_(list(self._state.values()))
        found = []
        with CheckpointManager(url, **options) as manager:
            dist.barrier()
            seconds = timed(
                lambda: (found.append(manager.resume({"state": self._state})), dist.barrier())
            )
        if self._digest() != self._digests:
            raise SystemExit("A resume gave other values than were saved")
        return seconds, found[0].stats

    def wipe(self, lost=True):
        """Empty the cache of each node that is `lost`."""
        dist.barrier()
        if lost:
            shutil.rmtree(self._folder / "cache", ignore_errors=True)
        dist.barrier()

    def _digest(self):
        return [xxh3_64_intdigest(tensor.numpy()) for tensor in self._state.values()]


def _from_bucket(rank, folder, scale, url, free, slow, rounds):
    job = Job(folder, scale)
    job.save(url, **free)
    warm = job.resume(url, **free)[1].bytes_downloaded
    job.wipe()
    cold = job.resume(url, **free)[1].bytes_downloaded / job.nbytes
    job.wipe()
    tight = partial(job.resume, url, **free, config={"memory_budget": BUDGET_MIB * MIB})
    peak = extra_peak(tight)[1]

    def after_a_loss():
        # A resume fills every cache. After a save, each holds only what its node wrote.
        job.wipe()
        job.save(url, **free)
        job.wipe(lost=rank == 1)
        return job.resume(url, **slow)[0]

    def alone():
        job.wipe()
        return job.resume(url, **slow, config={"peer_reads": False})[0]

    return warm, cold, peak, job.nbytes, race({PEERS: after_a_loss, ALONE: alone}, rounds)


def _from_disk(rank, folder, scale, run):
    job = Job(folder, scale)
    job.save(run)
    return job.resume(run)[1].bytes_read / job.nbytes


def nodes(bench):
    scale, on = bench.scale / 3, partial(map, bench.folder.joinpath)
    with (
        servers.minio("/dev/shm") as server,
        servers.proxy_process(server.endpoint, server.kind, link_rate=LINK_RATE) as link,
    ):
        store = server.store()
        bucket = store.url, store.kwargs, store.through(link).kwargs
        found = run_nodes(list(on("abcd")), _from_bucket, scale, *bucket, min(bench.rounds, 3))
    warm, cold, peaks, sizes, seconds = zip(*found, strict=True)
    label = "Bytes from the store for a cold resume on 4 nodes, against the state"
    bench.figure(label, sum(cold), "x", at_most=1.05)
    bench.figure("Bytes from the store after a restart that lost no node", sum(warm), at_most=0)
    label = f"Extra peak memory of a rank in a cold resume, with a budget of {BUDGET_MIB} MiB"
    bench.figure(label, max(peaks), " MiB", at_most=BUDGET_MIB)
    read = run_nodes(list(on("aabb")), _from_disk, scale, bench.folder / "shared")
    label = "Bytes from a shared disk for a node of 2 ranks, against the state"
    bench.figure(label, max(sum(read[:2]), sum(read[2:])), "x", at_most=1.1)
    times = bench.table(f"Resume of {sizes[0] / 1e9:.2g} GB, one of 4 nodes lost", seconds[0])
    label = "Resume after losing a node, speed against no peer reads"
    bench.figure(label, ratio(times, ALONE, PEERS), "x", at_least=4)
