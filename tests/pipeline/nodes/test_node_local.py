"""Each node is a folder. Scenarios that need no other processes share one set of them."""

import errno
import logging
import os
import shutil
import signal
import time
from functools import partialmethod
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptmgr
from ckptmgr import CheckpointManager, PerRank, keep_best, keep_last
from ckptmgr.distributed.peers import Channel
from ckptmgr.errors import (
    CheckpointError,
    ConfigError,
    CoordinationError,
    CorruptCheckpointError,
    StorageError,
)
from ckptmgr.storage.io.writer import DiskWriter
from tests.soak.nodes import crash_at_steps
from tests.support.nodes import (
    is_at,
    numbers_in,
    open_run,
    resumed,
    save_steps,
    state_at,
    train,
    whole,
)
from tests.support.processes import Died, run_ranks


def once(rank, action, *args):
    """Rank 0 changes the disks while no rank uses them."""
    dist.barrier()
    if rank == 0:
        action(*args)
    dist.barrier()


def wipe(*folders):
    for folder in folders:
        shutil.rmtree(folder)


def flip(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.unlink()  # Older checkpoints may link it.
    path.write_bytes(data)


def shards(folder, number):
    return {path.name for path in folder.glob(f"checkpoint.{number}/*.safetensors")}


def is_whole(loaded, step):
    return all(torch.equal(loaded["state"][name], value) for name, value in whole(step).items())


class Warnings(logging.Handler):
    def __init__(self):
        super().__init__(logging.WARNING)
        self.text = ""
        logging.getLogger("ckptmgr").addHandler(self)

    def emit(self, record):
        self.text += record.getMessage() + "\n"


def first_launch(rank, folders, options):
    manager, warnings = open_run(folders[rank], keep=2, **options), Warnings()
    assert resumed(manager) is None
    objs = state_at(-1)
    for step in range(3):
        train(objs, step)
        saved = manager.save_async(objs, step=step).result()
    manager.wait()
    assert "on other nodes" not in warnings.text
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    return saved.stats.bytes_reused


def second_launch(rank, folders, options):
    with open_run(folders[rank], keep=2, **options) as manager:
        record = manager.resume(objs := state_at(-1))
        train(objs, 3)
        assert is_at(objs, 3)
        return record.number, record.stats.bytes_downloaded, manager.save(objs, step=3).number


def test_a_job_loses_a_node_and_a_copy_and_resumes_on_other_ranks_with_no_download(
    tmp_path, s3_store
):
    a, b, c, d = (tmp_path / name for name in "abcd")
    options = {"mirrors": [(s3_store.url, s3_store.storage_options)]}
    reused = run_ranks(4, first_launch, [a, b, c, d], options)
    assert reused.pop(1) == Died(-9) and any(reused)
    assert [numbers_in(node)[-2:] for node in (a, b, c, d)] == [[1, 2]] * 4
    every = set.union(*(shards(node, 2) for node in (a, b, c, d)))
    assert all(sum(name in shards(node, 2) for node in (a, b, c, d)) == 2 for name in every)

    wipe(b)
    flip(d / "checkpoint.2" / min(shards(d, 2) & shards(a, 2)))
    flip(c / "checkpoint.2" / "index.json")
    assert run_ranks(5, second_launch, [b, d, c, d, a], options) == [(2, 0, 3)] * 5
    mirror = CheckpointManager(s3_store.url, storage_options=s3_store.storage_options)
    assert mirror.verify().step == 3 and is_whole(mirror.load(), 3)


def lost_nodes(rank, root):
    a, b, c = nodes = [root / name for name in "abc"]
    mirrored = {"mirrors": [root / "mirror"], "config": {"mirror_interval": 3600}}
    with open_run(nodes[rank], **mirrored) as manager:
        save_steps(manager, [0])
        manager.wait()
        save_steps(manager, [1, 2])
    once(rank, wipe, a, b)
    assert [each.step for each in CheckpointManager(root / "mirror").list()] == [0, 2]
    with open_run(nodes[rank], **mirrored) as manager:
        assert resumed(manager).step == 2
    once(rank, CheckpointManager(root / "mirror").delete, 2)
    with open_run(nodes[rank], **mirrored) as manager:
        assert resumed(manager).step == 0
    with pytest.raises(CorruptCheckpointError, match="No node of this job has") as caught:
        open_run(nodes[rank]).resume(objs := state_at(-1))
    assert is_at(objs, -1) and "overwritten" not in str(caught.value)
    once(rank, wipe, c)
    warnings = Warnings()
    assert resumed(open_run(nodes[rank])) is None
    assert ("on other nodes" in warnings.text) == (rank == 0)
    with open_run(nodes[rank], **mirrored) as manager:
        assert resumed(manager).step == 0 and save_steps(manager, [1])[0].number == 3


def torn_saves(rank, root):
    nodes = [root / name for name in "abc"]

    def tear(number, marker):
        """As if only the first node had published."""
        (nodes[0] / f"checkpoint.{number}" / "unconfirmed").write_bytes(marker)
        wipe(*(node / f"checkpoint.{number}" for node in nodes[1:]))

    save_steps(open_run(nodes[rank]), [0])
    once(rank, tear, 0, b"first")
    manager = open_run(nodes[rank])
    assert resumed(manager) is None
    assert [saved.number for saved in save_steps(manager, [0, 1])] == [1, 2]
    once(rank, tear, 2, b"")
    manager = open_run(nodes[rank], keep=1)
    assert manager.prune() == [] and resumed(manager).number == 1
    save_steps(manager, [1])
    assert numbers_in(nodes[rank]) == [3]


def histories(rank, root):
    old, new = [root / name for name in "abc"], [root / name for name in "cde"]
    save_steps(open_run(old[rank], {"peer_copies": 2}), [0])
    once(rank, shutil.copytree, old[2], root / "d")
    save_steps(open_run(old[rank], {"peer_copies": 2}), [1, 2, 3])
    manager = open_run([root / name for name in "dee"][rank])
    assert resumed(manager).step == 0
    (winner,) = save_steps(manager, [11])
    manager, warnings = open_run(new[rank], keep=1), Warnings()
    assert resumed(manager).id == winner.id
    assert ("losing branch" in warnings.text) == (rank == 0)
    assert save_steps(manager, [12])[0].number == 4
    assert numbers_in(new[rank]) == ([1, 2, 3, 4] if rank == 0 else [4])
    assert resumed(manager, 3).step == 3
    manager.delete(2)
    assert 2 not in numbers_in(new[rank])


def collective_verbs(rank, root):
    nodes, mirror = [root / name for name in "abc"], CheckpointManager(root / "mirror")
    config = {"mirror_interval": 3600}
    manager = open_run(nodes[rank], config, mirrors=[root / "mirror"])
    saved = [manager.save(state_at(step), step=step, metrics={"loss": step}) for step in range(5)]
    manager.pin(saved[1])
    manager.wait()
    assert {(c.number, c.pinned) for c in mirror.list()} >= {(1, True), (4, False)}
    assert manager.list()[1].pinned and manager.verify().number == 4
    with pytest.raises(ConfigError, match="pinned"):
        manager.delete(1)
    with pytest.raises(ConfigError, match="different checkpoints"):
        manager.delete(rank)
    once(rank, manager.set_metrics, 3, {"loss": -1})
    rule = keep_last(1) | keep_best("loss")
    assert [c.step for c in manager.prune(rule, dry_run=True)] == [0, 2]
    assert [c.step for c in manager.prune(rule, verify=True)] == [0, 2]
    assert numbers_in(nodes[rank]) == [1, 3, 4]
    assert CheckpointManager(nodes[rank]).prune(1) == []
    assert is_whole(manager.load(), 4)

    once(rank, lambda: flip(nodes[0] / "checkpoint.3" / min(shards(nodes[0], 3))))
    assert manager.rollback(3).number == 5
    assert resumed(manager).step == 3
    manager.unpin(1)
    manager.delete(4)
    manager.close()
    assert [(c.number, c.pinned) for c in mirror.list()] == [(0, False), (1, False), (5, False)]
    assert is_whole(mirror.load(), 3)
    once(rank, wipe, nodes[0], nodes[1])
    with open_run(nodes[rank], config, mirrors=[root / "mirror"]) as manager:
        assert manager.rollback(1).number == 6
    once(rank, wipe, nodes[2])
    assert resumed(open_run(nodes[rank])).step == 1


def upload_of_a_damaged_copy(rank, root):
    nodes = [root / name for name in "abc"]
    save_steps(open_run(nodes[rank]), [0])
    once(rank, lambda: [flip(nodes[1] / "checkpoint.0" / name) for name in shards(nodes[1], 0)])
    with open_run(nodes[rank], mirrors=[root / "mirror"]) as manager:
        manager.pin(0)
    assert CheckpointManager(root / "mirror").verify().pinned


def bad_bytes_and_a_full_disk(rank, root):
    manager, send, store = open_run(root / "abc"[rank]), Channel.send_bytes, DiskWriter.store

    def garble(channel, view, times):
        if len(view) > 5000 and times:
            times.pop()
            view = memoryview(bytes(len(view)))
        send(channel, view)

    def fill_up(writer, source, digests, times):
        if getattr(source, "is_remote", False) and times:
            times.pop()
            raise StorageError(errno.ENOSPC, "No space left on device")
        store(writer, source, digests)

    for step, (owner, name, fault) in enumerate(
        [(Channel, "send_bytes", garble), (DiskWriter, "store", fill_up)]
    ):
        for times in ([0], [0] * 100):
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(owner, name, partialmethod(fault, times=times))
                if len(times) == 1:
                    save_steps(manager, [step])
                    assert manager.verify().step == step and (rank != 1 or not times)
                else:
                    with pytest.raises(CheckpointError, match=r"twice|No space"):
                        save_steps(manager, [9])
    assert resumed(manager).step == 1
    assert not list((root / "abc"[rank]).glob("*.tmp/*/*.safetensors"))


def damage_is_not_linked_again(rank, root):
    folder = root / "abc"[rank]
    manager = open_run(folder, {"reverify_every": 1000})
    save_steps(manager, [0, 0])
    if rank == 1:
        for path in folder.glob("checkpoint.1/*.safetensors"):
            before, data = path.stat(), path.read_bytes()
            path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))  # As when a bit rots.
        with pytest.raises(CorruptCheckpointError, match="on this node"):
            manager.verify()
    save_steps(manager, [0])
    assert manager.verify().number == 2


def uneven_config(rank, root):
    save_steps(open_run(root / "abc"[rank], {"peer_copies": [2, 0, 1][rank]}), [0])
    assert is_whole(ckptmgr.load(root / "abc"[rank]), 0)


def a_lone_part_gives_nothing_older(rank, root):
    options = {"mirrors": [root / "mirror"], "on_event": (events := []).append}
    manager = open_run(folder := root / "abc"[rank], {"mirror_interval": 3600}, **options)
    save_steps(manager, [0])
    manager.wait()
    save_steps(manager, [1])
    plain = CheckpointManager(folder, process_group=False, **options)
    for read in (manager.load, plain.load, lambda: plain.resume({"state": whole(-1)})):
        with pytest.raises(CorruptCheckpointError, match="part of a node-local"):
            read()
    assert "damaged" not in [event.kind for event in events]
    dist.barrier()
    manager.close()
    assert is_whole(manager.load(), 1)


def late_metrics_outlive_their_node(rank, root):
    rule = keep_last(1) | keep_best("loss")
    manager = open_run(folder := root / "abc"[rank], keep=rule)
    save_steps(manager, [0])
    if rank == 2:
        manager.set_metrics(0, {"loss": 1})
    manager.save(state_at(1), metrics={"loss": 2})
    once(rank, wipe, root / "c")
    open_run(folder, keep=rule).prune()
    assert numbers_in(root / "a") == [0, 1]


def a_whole_save_that_never_returned_is_mirrored(rank, root):
    save_steps(open_run(folder := root / "abc"[rank]), [0])
    (folder / "checkpoint.0" / "unconfirmed").touch()
    with open_run(folder, mirrors=[root / "mirror"]) as manager:
        assert resumed(manager).step == 0
    assert CheckpointManager(root / "mirror").verify().step == 0


class Notes:
    def __init__(self, text):
        self.text = text

    def serialize(self, folder):
        Path(folder, "notes.txt").write_text(self.text)
        Path(folder, "empty").touch()

    def deserialize(self, folder):
        self.text = Path(folder, "notes.txt").read_text()


def compressed_shards_and_user_files(rank, root):
    def open_at(node):
        config = {"compression": "zstd", "peer_reads": False}
        return open_run(root / node, config, mirrors=[root / "mirror"])

    with open_at("abb"[rank]) as manager:
        for step in range(2):
            manager.save(state_at(step) | {"notes": PerRank(Notes(f"{rank}"))}, step=step)
    dist.barrier()
    assert is_whole(ckptmgr.load(root / "mirror", keys=["state"]), 1)
    once(rank, wipe, root / "b", root / "mirror")
    with open_at("cda"[rank]) as manager:
        manager.resume(objs := state_at(-1) | {"notes": PerRank(notes := Notes(""))})
    assert is_at(objs, 1) and notes.text == f"{rank}"
    assert CheckpointManager(root / "mirror").verify().step == 1


def every_scenario(rank, root, scenarios):
    for scenario in scenarios:
        try:
            scenario(rank, root / scenario.__name__)
        except BaseException:
            dist.destroy_process_group()
            raise


@pytest.mark.parametrize(
    "scenarios",
    [
        (lost_nodes, torn_saves, histories, compressed_shards_and_user_files),
        (collective_verbs, upload_of_a_damaged_copy, bad_bytes_and_a_full_disk),
        (
            damage_is_not_linked_again,
            uneven_config,
            a_lone_part_gives_nothing_older,
            late_metrics_outlive_their_node,
            a_whole_save_that_never_returned_is_mirrored,
        ),
    ],
    ids=["resumes", "changes", "mistakes"],
)
def test_three_nodes(tmp_path, scenarios):
    assert run_ranks(3, every_scenario, tmp_path, scenarios) == [None] * 3


def save_twice(rank, folders):
    save_steps(open_run(folders[rank]), [0, 1])


def test_parts_in_one_folder_load_and_are_copied_as_an_ordinary_checkpoint(tmp_path, on_release):
    nodes = [tmp_path / name for name in "abc"]
    run_ranks(3, save_twice, nodes)
    with pytest.raises(CorruptCheckpointError, match="part of a node-local"):
        ckptmgr.load(nodes[0])
    snippet = """
    import sys
    manager = ckptmgr.CheckpointManager(sys.argv[1])
    print(manager.prune(1), manager.gc(0))
    """
    assert on_release(snippet, nodes[0]).strip() == "[] []" and numbers_in(nodes[0]) == [0, 1]
    for node in nodes[:2]:
        shutil.copytree(node, tmp_path / "union", dirs_exist_ok=True)
    assert is_whole(ckptmgr.load(tmp_path / "union" / "checkpoint.0"), 0)
    ckptmgr.copy_checkpoints(tmp_path / "union", tmp_path / "plain")
    plain = CheckpointManager(tmp_path / "plain")
    assert is_whole(plain.load(), 1) and [c.step for c in plain.prune(1)] == [0]
    assert resumed(open_run(tmp_path / "plain")).step == 1


def halt_in_a_transfer(rank, root, how):
    def halt(channel, view):
        if len(view) > 5000:
            (root / "pid").write_text(str(os.getpid()))
            os.kill(os.getpid(), how)
        send(channel, view)

    manager, send = open_run(root / "abc"[rank]), Channel.send_bytes
    save_steps(manager, [0])
    manager = open_run(root / "abc"[rank], {"request_timeout": 5, "coordination_timeout": 8})
    if rank == 1:
        Channel.send_bytes = halt
    dist.barrier()
    with pytest.raises(CoordinationError, match="rank 1"):
        save_steps(manager, [1])
    if rank == 0 and how == signal.SIGSTOP:
        while not (root / "pid").exists():
            time.sleep(0.1)
        os.kill(int((root / "pid").read_text()), signal.SIGKILL)
    return numbers_in(root / "abc"[rank])


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "stalls"])
def test_a_peer_that_halts_in_a_transfer_hangs_nobody(tmp_path, how):
    assert run_ranks(3, halt_in_a_transfer, tmp_path, how) == [[0], Died(-9), [0]]


def test_a_crash_at_some_steps_of_the_commit_loses_no_acknowledged_save(tmp_path):
    assert crash_at_steps(tmp_path, 1, [21, 26, 33]) == 3


def test_one_process_is_one_node_and_a_remote_path_is_refused(tmp_path):
    with open_run(tmp_path / "run", keep=1, mirrors=[tmp_path / "mirror"]) as manager:
        save_steps(manager, [0, 1])
    assert resumed(open_run(tmp_path / "run")).step == 1
    assert is_whole(ckptmgr.load(tmp_path / "mirror"), 1)
    with pytest.raises(ConfigError, match="among the mirrors"):
        open_run("memory://run")
    with pytest.raises(ConfigError, match="True or False"):
        CheckpointManager(tmp_path, node_local="false")
    with pytest.raises(ConfigError, match="0 or more"):
        open_run(tmp_path, {"peer_copies": -1})
