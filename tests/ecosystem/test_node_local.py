"""Node-local runs: every step of the commit, network namespaces, and two torchrun agents."""

import ctypes
import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckptmgr import CheckpointManager
from ckptmgr.errors import StorageError
from ckptmgr.storage.io.writer import DiskWriter
from tests.soak.nodes import crash_at_steps
from tests.support.nodes import open_run, resumed, save_steps
from tests.support.processes import run_process, run_ranks
from tests.support.training import ROOT


@pytest.mark.timeout(900)
@pytest.mark.parametrize("victim", range(3))
def test_a_crash_of_each_node_at_each_step_loses_no_acknowledged_save(tmp_path, victim):
    assert crash_at_steps(tmp_path, victim, itertools.count()) > 30


def a_stuck_upload(rank, root):
    def stick(writer, source, digests):
        if writer.backend.url.endswith("mirror"):
            mended.wait(60)
        store(writer, source, digests)

    store, mended = DiskWriter.store, threading.Event()
    save_steps(open_run(root / "abc"[rank]), [0])
    manager = open_run(root / "abc"[rank], {"stall_timeout": 3}, mirrors=[root / "mirror"])
    with pytest.MonkeyPatch.context() as patch, manager:
        if rank == 1:
            patch.setattr(DiskWriter, "store", stick)
        resumed(manager)
        if rank == 0:
            with pytest.raises(StorageError, match="no progress"):
                manager.wait()
        dist.barrier()
        mended.set()
    assert CheckpointManager(root / "mirror").verify().step == 0


def a_node_without_the_mirror(rank, root):
    mirrors = [] if rank == 1 else [root / "mirror"]
    manager = open_run(root / "abc"[rank], {"coordination_timeout": 5}, mirrors=mirrors)
    dist.barrier()
    save_steps(manager, [0])
    if rank == 0:
        with pytest.raises(StorageError, match=r"other mirrors.*rank 1") as caught:
            manager.wait()
        assert "process_group" not in str(caught.value)
    dist.barrier()


@pytest.mark.parametrize("scenario", [a_stuck_upload, a_node_without_the_mirror])
def test_a_node_that_does_not_upload_hangs_no_wait(tmp_path, scenario):
    assert run_ranks(3, scenario, tmp_path) == [None] * 3


def ip(*words):
    subprocess.run(["ip", *words], check=True, capture_output=True, text=True)


@pytest.fixture
def namespaces():
    """Three nodes, whose only way to each other is a veth to a bridge in a fourth namespace."""
    switch, *nodes = names = [f"ckptmgr-{os.getpid()}-{i}" for i in range(4)]
    try:
        try:
            for name in names:
                ip("netns", "add", name)
            ip("-n", switch, "link", "add", "switch", "up", "type", "bridge")
            for i, node in enumerate(nodes):
                peer = "peer", "name", "eth0", "netns", node
                ip("-n", switch, "link", "add", f"port{i}", "type", "veth", *peer)
                ip("-n", switch, "link", "set", f"port{i}", "master", "switch", "up")
                ip("-n", node, "address", "add", f"10.0.0.{i + 1}/24", "dev", "eth0")
                for device in ("eth0", "lo"):
                    ip("-n", node, "link", "set", device, "up")
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"No network namespaces here: {getattr(error, 'stderr', error)}")
        yield nodes
    finally:
        for name in names if shutil.which("ip") else ():
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


def in_namespace(namespace, rank, size, address, folder, steps):
    with open(f"/run/netns/{namespace}") as handle:
        assert ctypes.CDLL(None).setns(handle.fileno(), 0) == 0
    os.environ["GLOO_SOCKET_IFNAME"] = "eth0"
    dist.init_process_group("gloo", init_method=f"tcp://{address}", rank=rank, world_size=size)
    with open_run(folder, keep=1) as manager:
        record = resumed(manager)
        save_steps(manager, steps)
    dist.barrier()
    return record and (record.step, record.stats.bytes_from_peers > 0)


def test_nodes_in_network_namespaces_resume_from_each_other(tmp_path, namespaces):
    def launch(nodes, port, steps):
        def start(rank, node):
            job = rank, len(nodes), f"10.0.0.{nodes[0] + 1}:{port}", tmp_path / str(node), steps
            return run_process(in_namespace, namespaces[node], *job)

        with ThreadPoolExecutor(len(nodes)) as pool:
            return list(pool.map(start, itertools.count(), nodes))

    assert launch([0, 1, 2], 29500, [0, 1]) == [None] * 3
    shutil.rmtree(tmp_path / "0")
    assert launch([2, 0, 1, 0], 29501, [2]) == [(1, True)] * 4


def two_agents(folders, *args):
    """The losses that they print, and their exit statuses."""
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    agents = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", ROOT / "examples/node_local.py", folder, *args],
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for node, folder in enumerate(folders)
    ]
    output = "".join(agent.communicate()[0] for agent in agents)
    return set(re.findall(r"rank (\d) step (\d+) loss (\S+)", output)), [a.wait() for a in agents]


def test_the_example_survives_a_lost_node_under_two_torchrun_agents(tmp_path):
    a, b, mirror = tmp_path / "a", tmp_path / "b", f"--mirror={tmp_path / 'mirror'}"
    unbroken, statuses = two_agents([tmp_path / "x", tmp_path / "y"])
    assert len(unbroken) == 40 and statuses == [0, 0]
    before, statuses = two_agents([a, b], "--kill-at=12")
    assert 0 not in statuses
    shutil.rmtree(b)
    after, statuses = two_agents([b, a], mirror)
    assert statuses == [0, 0] and before | after == unbroken
    assert min(int(step) for _, step, _ in after) >= 11
    assert open_run(tmp_path / "nowhere", mirrors=[tmp_path / "mirror"]).verify().step == 19
