"""Real processes for tests, forked from one that has imported torch so that each starts at once."""

import gc
import io
import multiprocessing
import os
import sys
import traceback
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
        "ckptmgr.manager",
        "ckptmgr.pipeline.load.resume",
        "ckptmgr.pipeline.nodes.rollback",
        "ckptmgr.pipeline.save.saver",
        "platformdirs",
        "pytest",
        "s3fs",
    ]
)


@dataclass(frozen=True)
class Died:
    """The result of a process that ended without one."""

    status: int


def run_ranks(size, function, *args, hosted_by_rank_0=None, backend="gloo"):
    """Each rank's result of `function(rank, *args)`, in one group. An exception fails the test.

    This process hosts the store, as a launcher does, unless a port for rank 0 is given.
    """
    host = (
        None
        if hosted_by_rank_0
        else dist.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
    )
    port = hosted_by_rank_0 or host.port
    common = size, port, host is None, backend, function, args
    return _run([(_as_rank, (rank, *common)) for rank in range(size)])


def run_nodes(folders, function, *args):
    """`run_ranks` of `function(rank, folder, *args)`, with one rank for each of `folders`.

    Ranks with the same folder are a node: it is their working directory, and holds their cache.
    To wipe a node, remove its folder.
    """
    return run_ranks(len(folders), _on_node, list(folders), function, args)


def _on_node(rank, folders, function, args):
    folders[rank].mkdir(parents=True, exist_ok=True)
    os.chdir(folders[rank])
    os.environ["CKPTMGR_CACHE_DIR"] = str(folders[rank] / "cache")
    return function(rank, folders[rank], *args)


def run_process(function, *args):
    """The result of `function(*args)` in another process."""
    return _run([(function, args)])[0]


def _run(calls):
    started = []
    try:
        for function, args in calls:
            ours, theirs = _context.Pipe(duplex=False)
            process = _context.Process(
                target=_main, args=(theirs, dict(os.environ), function, args)
            )
            process.start()
            theirs.close()
            started.append((process, ours))
        outcomes = [_outcome(*pair) for pair in started]
    finally:
        for process, connection in started:
            process.kill()
            process.join()
            connection.close()
    failures = [f"process {i}: {value}" for i, (ok, value) in enumerate(outcomes) if not ok]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def _outcome(process, connection):
    if not connection.poll(150):
        return False, "it hangs"
    try:
        outcome = torch.load(io.BytesIO(connection.recv_bytes()), weights_only=False)
    except EOFError:
        process.join()
        return True, Died(process.exitcode)
    return outcome


def _main(connection, environment, function, args):
    # A full collection of all that torch imported holds the GIL for seconds on a busy machine, and
    # so stops the heartbeats.
    gc.freeze()
    os.environ.clear()
    os.environ.update(environment)
    torch.set_num_threads(1)
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    torch.save(outcome, data := io.BytesIO())
    connection.send_bytes(data.getvalue())


def _as_rank(rank, size, port, rank_0_hosts, backend, function, args):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    store = dist.TCPStore("127.0.0.1", port, size, rank_0_hosts and rank == 0)
    timeout = timedelta(seconds=90)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
    # A rank that closed its connections at once would fail one that gloo is still connecting.
    store.set(f"connected/{rank}", "")
    store.wait([f"connected/{other}" for other in range(size)])
    return function(rank, *args)
