import os

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.nodes import find_nodes
from ckptmgr.distributed.world import find_world
from tests.support.processes import run_nodes


def discover(rank, folder):
    with Collective(find_world(None), "resume", 60) as collective:
        nodes = find_nodes(collective, folder / "run")
        without = find_nodes(collective, None if rank == 2 else folder / "run")
    return nodes.ranks, list(without.of_rank)


def test_ranks_that_see_one_folder_are_a_node_whatever_its_path(tmp_path):
    (tmp_path / "a/run").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "a")
    (stale := tmp_path / "a/run/.ckptmgr-node.killed.0").touch()
    os.utime(stale, (0, 0))
    found = run_nodes([tmp_path / name for name in ("a", "b", "link", "c")], discover)
    assert found == [([[0, 2], [1], [3]], [0, 1, 2, 3])] * 4
    assert not list(tmp_path.glob("*/run/*"))
