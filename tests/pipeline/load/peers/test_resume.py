"""Real processes as nodes with separate caches. A mounted folder stands for the bucket."""

import os
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from ckptmgr import CheckpointManager, CoordinationError, Sharded, restore
from ckptmgr.distributed.peers import Channel
from ckptmgr.pipeline.load.peers import policy
from tests.support.processes import Died, run_nodes

ROWS, COLUMNS = 1200, 256
NBYTES = 3 * ROWS * COLUMNS * 4
INDEX = 20_000


class Vocabulary:
    def __init__(self, data=b""):
        self.data = data

    def serialize(self, folder):
        Path(folder, "words").write_bytes(self.data)

    def deserialize(self, folder):
        self.data = Path(folder, "words").read_bytes()


def state(seed):
    generator = torch.Generator().manual_seed(seed)
    return {name: torch.rand(ROWS, COLUMNS, generator=generator) for name in "abc"}


@pytest.fixture(autouse=True)
def restored_threshold(monkeypatch):
    monkeypatch.setattr(policy, "WORTH_SHARING", policy.WORTH_SHARING)


def manager(run, cache_dir=None, backend="object", worth_sharing=0, **config):
    policy.WORTH_SHARING = worth_sharing
    config = {"shard_size": "1MiB", "memory_budget": "32MiB", **config}
    return CheckpointManager(run, backend=backend, cache_dir=cache_dir, config=config)


def resume(run, seed=1, **options):
    found = {name: torch.zeros(ROWS, COLUMNS) for name in "abc"}
    with manager(run, **options) as own:
        stats = own.resume({"state": found}).stats
    assert all(torch.equal(found[name], tensor) for name, tensor in state(seed).items())
    assert not [thread for thread in threading.enumerate() if thread.name == "ckptmgr-peer"]
    return stats


def total(all_stats, kind):
    return sum(getattr(stats, f"bytes_{kind}") for stats in all_stats)


def nodes(tmp_path, names):
    return [tmp_path / name for name in names]


def by_case(results):
    return {case: [each[case] for each in results] for case in results[0]}


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def shards(folder):
    return sorted(path for path in folder.rglob("*") if path.stat().st_size > 1 << 17)


def save_and_restart(rank, folder, run):
    with manager(run) as own:
        own.save({"state": state(1)})
    return resume(run)


def resume_on(rank, folder, run):
    return resume(run)


def test_a_restart_downloads_no_shard_while_some_node_has_a_sound_copy(tmp_path):
    run = tmp_path / "run"
    stats = run_nodes(nodes(tmp_path, "abc"), save_and_restart, run)
    assert total(stats, "downloaded") < INDEX
    assert total(stats, "from_peers") == pytest.approx(2 * NBYTES, rel=0.01)

    shutil.rmtree(tmp_path / "a")
    for path in shards(tmp_path / "b"):
        flip(path)
    stats = run_nodes(nodes(tmp_path, "acbb"), resume_on, run)
    assert total(stats, "downloaded") < INDEX
    assert stats[0].bytes_from_peers >= NBYTES
    assert stats[1].bytes_from_peers < INDEX
    assert 0 < total(stats[2:], "from_peers") < NBYTES / 3


def cold_resumes(rank, folder, run):
    default = policy.WORTH_SHARING
    found = {
        "small": resume(run, cache_dir="small", worth_sharing=default),
        "small, forced": resume(run, cache_dir=False, worth_sharing=default, peer_reads=True),
        "no cache folder": resume(run, cache_dir="/dev/null/cache"),
        "cached": resume(run),
        "without a cache": resume(run, cache_dir=False),
        "little memory": resume(run, cache_dir=False, memory_budget="512KiB"),
        "cache too small": resume(run, cache_dir=run.with_name("one"), cache_size_limit="1MiB"),
        "one node": resume(run, cache_dir=run.with_name("one")),
        "off": resume(run, cache_dir=False, peer_reads=False),
        "disk": resume(run, backend=None),
        "one node's disk": resume(run, backend=None, cache_dir=False),
        "forced": resume(run, backend=None, cache_dir=False, peer_reads="true"),
    }
    renamed = {"moved": {"b": torch.zeros(ROWS, COLUMNS)}}
    rename = {"state": "moved", "state/a": None, "state/c": None}
    found["renamed"] = restore(run, renamed, rename=rename, backend="object", cache_dir=False).stats
    assert torch.equal(renamed["moved"]["b"], state(1)["b"])
    # Rows that overlap, and a user's file.
    rows = Sharded(torch.zeros(600, COLUMNS), shape=(ROWS, COLUMNS), offset=(200 * rank, 0))
    objs = {"rows": rows, "words": (words := Vocabulary())}
    found["parts"] = manager(run.with_name("parts"), cache_dir="other").resume(objs).stats
    assert torch.equal(rows.tensor, state(1)["a"][200 * rank :][:600])
    assert words.data == b"word" * 100_000
    return found


def test_a_cold_resume_reads_a_store_once_and_a_shared_disk_once_for_each_node(tmp_path):
    manager(tmp_path / "run", cache_dir=False).save({"state": state(1)})
    parts = {"rows": state(1)["a"], "words": Vocabulary(b"word" * 100_000)}
    manager(tmp_path / "parts", cache_dir=False).save(parts)
    found = by_case(run_nodes(nodes(tmp_path, "abac"), cold_resumes, tmp_path / "run"))

    def copies(case, kind):
        return round(total(found[case], kind) / NBYTES, 1)

    assert (copies("small", "downloaded"), copies("small", "from_peers")) == (3, 0)
    odd_caches = "without a cache", "cache too small", "no cache folder"
    for case in ("cached", "little memory", "small, forced", *odd_caches):
        assert (copies(case, "downloaded"), copies(case, "from_peers")) == (1, 3), case
    assert copies("cached", "written") == 3
    assert (copies("one node", "downloaded"), copies("one node", "from_peers")) == (1, 0)
    assert copies("renamed", "downloaded") <= 0.4 < copies("renamed", "from_peers")
    assert (copies("off", "downloaded"), copies("off", "from_peers")) == (4, 0)
    assert (copies("disk", "read"), copies("disk", "from_peers")) == (3, 1)
    assert (copies("one node's disk", "read"), copies("forced", "read")) == (4, 1)
    assert total(found["parts"], "downloaded") == pytest.approx(NBYTES / 3 + 4e5, rel=0.02)


def with_a_bad_peer(rank, folder, run):
    send, found = Channel.send_bytes, {}

    def on_rank_1(fault, **options):
        def faulty(channel, view):
            send(channel, fault(view) if rank == 1 and len(view) >= 1 << 16 else view)

        Channel.send_bytes = faulty
        # A wait for a peer whose connection has broken would outlast the test.
        return resume(run, cache_dir=False, **{"request_timeout": 1000} | options)

    def stop(view):
        if first.acquire(blocking=False):
            os.kill(os.getpid(), signal.SIGSTOP)
        return view

    def die(view):
        os.kill(os.getpid(), signal.SIGKILL)

    found["bad bytes"] = on_rank_1(lambda view: memoryview(bytes(len(view))))
    found["too many"] = on_rank_1(lambda view: memoryview(bytes(len(view) + 1)))
    found["raises"] = on_rank_1(lambda view: 1 / 0)
    for case, lacks_a_network in (("unreachable", rank == 1), ("all unreachable", True)):
        with pytest.MonkeyPatch.context() as patch:
            if lacks_a_network:
                patch.setenv("GLOO_SOCKET_IFNAME", "missing")
            found[case] = on_rank_1(lambda view: view)
    first, pids = threading.Lock(), [None] * 3
    dist.all_gather_object(pids, os.getpid())
    if rank == 0:
        threading.Thread(target=wake_later, args=(pids[1],)).start()
    found["stopped"] = on_rank_1(stop, request_timeout=1)
    with pytest.raises(CoordinationError, match="rank 1"):
        on_rank_1(die, coordination_timeout=3, request_timeout=3)
    return found


def wake_later(pid):
    while "T" not in os.popen(f"ps -o state= -p {pid}").read():
        time.sleep(0.2)
    time.sleep(2)
    os.kill(pid, signal.SIGCONT)


def test_a_peer_that_fails_stalls_or_sends_bad_bytes_costs_only_time(tmp_path):
    manager(tmp_path / "run", cache_dir=False).save({"state": state(1)})
    first, killed, last = run_nodes(nodes(tmp_path, "abc"), with_a_bad_peer, tmp_path / "run")
    assert killed == Died(-signal.SIGKILL)
    for case, stats in by_case([first, last]).items():
        assert total(stats, "downloaded") > NBYTES, case


def fall_back(rank, folder, run):
    # A rank that waited for one that gave up would outlast the test.
    return resume(run, request_timeout=1000, max_requests=1)


def test_damage_in_the_store_makes_all_ranks_fall_back_at_once(tmp_path):
    with manager(tmp_path / "run", cache_dir=False) as own:
        own.save({"state": state(1)})
        flip(shards(Path(own.save({"state": state(2)}).path.removeprefix("file://")))[1])
    assert total(run_nodes(nodes(tmp_path, "abc"), fall_back, tmp_path / "run"), "from_peers")
