import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.link import Link, PeerError
from ckptmgr.distributed.peers import Peers
from ckptmgr.distributed.world import find_world
from ckptmgr.errors import CoordinationError
from ckptmgr_aio.cancel import CancelScope, is_cancelled
from tests.support.processes import Died, run_ranks


def reverse(channel):
    size = channel.receive(int)
    channel.send_bytes(memoryview(bytes(channel.receive_bytes(memoryview(bytearray(size))))[::-1]))


def echoed(peers, rank, size, **options):
    data = os.urandom(size)
    with peers.open(rank, "reverse", **options) as channel:
        channel.send(size)
        channel.send_bytes(memoryview(data))
        return channel.receive_bytes(memoryview(bytearray(size + 1))) == data[::-1]


def silent(channel):
    while not is_cancelled():
        time.sleep(0.02)


def barrier(collective):
    collective.gather(None, None)
    collective.decide(lambda: None, None)


def exchange(rank):
    services = {"reverse": reverse, "raise": lambda channel: 1 / 0, "silent": silent}
    services["long"] = lambda channel: channel.send_bytes(memoryview(bytes(5000)))
    right = (rank + 1) % 3

    def ask(peers, service):
        with peers.open(right, service, redial=True) as channel:
            channel.receive_bytes(memoryview(bytearray(1000)))

    with Collective(find_world(None), "save", 60) as collective:
        with Peers(collective, services, 600, "test") as peers, ThreadPoolExecutor(4) as pool:
            sizes = [0, 1, 504, 505, 3 << 20] * 2
            results = pool.map(lambda size: echoed(peers, right, size), sizes)
            dist.barrier()  # The training's group is free meanwhile.
            assert all(results)
            for service in ("raise", "long", "unknown"):
                with pytest.raises(PeerError, match=f"rank {right}"):
                    ask(peers, service)
            with pytest.raises(PeerError):
                echoed(peers, right, 1)
            assert echoed(peers, right, 1, redial=True)
            with pytest.raises(PeerError):
                CancelScope(lambda: True).run(ask, peers, "silent")
            barrier(collective)
        return [thread.name for thread in threading.enumerate() if thread.name == "ckptmgr-peer"]


def test_channels_carry_bytes_and_fail_at_once_when_the_other_side_does():
    assert run_ranks(3, exchange) == [[]] * 3


def lose_peers(rank):
    def halt(channel):
        channel.send(os.getpid())
        os.kill(os.getpid(), signal.SIGKILL if rank == 1 else signal.SIGSTOP)

    if rank == 3:
        # It dies when the other side has its address.
        def connect(link, side):
            link._addresses.wait = lambda *args: os.kill(os.getpid(), signal.SIGKILL)
            real(link, side)

        real, Link.connect = Link.connect, connect
    finished = dist.distributed_c10d._get_default_store()
    with pytest.raises(CoordinationError), Collective(find_world(None), "save", 60) as collective:
        with Peers(collective, {"halt": halt, "reverse": reverse}, 3, "test") as peers:
            if rank:
                finished.wait(["finished"])
            else:
                for other in (1, 2):
                    with pytest.raises(PeerError), peers.open(other, "halt") as channel:
                        pid = channel.receive(int)
                        channel.send_bytes(memoryview(bytes(1 << 20)))
                os.kill(pid, signal.SIGCONT)
                assert echoed(peers, 2, 1 << 20, redial=True)
                # Its socket may accept the connection in the instant before it dies.
                with pytest.raises(PeerError, match=r"(connect to|transfer with) rank 3"):
                    echoed(peers, 3, 1)
                finished.set("finished", "")
        collective._rendezvous._dead = [1, 3]
        raise CoordinationError("over")


def test_a_peer_that_is_killed_or_stopped_hangs_nobody_and_aborts_no_process():
    assert run_ranks(4, lose_peers) == [None, Died(-9), None, Died(-9)]
