import random
from collections import namedtuple

import pytest

from ckptmgr.pipeline.load.peers import routes
from ckptmgr.pipeline.load.peers.holdings import Holdings, group_scans
from ckptmgr.storage.io.requests import without


@pytest.mark.parametrize("seed", range(40))
def test_a_piece_reaches_every_rank_and_leaves_the_store_once(seed):
    dice = random.Random(seed)
    node_of = [dice.randrange(7) for _ in range(24)]
    ranks = sorted(dice.sample(range(24), dice.randint(2, 24)))
    audience, holders = routes.by_node(ranks, node_of), dice.sample(range(8), dice.randrange(3))
    found = {r: routes.route(r, node_of[r], audience, holders, seed * 977) for r in ranks}
    reached = [rank for rank in ranks if found[rank].parent is None]
    at_hand = [rank for rank in ranks if node_of[rank] in holders]
    assert reached == at_hand if at_hand else len(reached) == 1
    for rank in reached:
        assert all(found[child].parent == rank for child in found[rank].children)
        reached += found[rank].children
    assert sorted(reached) == ranks
    entered = [node_of[rank] for rank in ranks if found[rank].enters]
    assert sorted(entered) == sorted(audience)


def test_a_rank_among_1024_has_few_neighbours():
    audience = routes.by_node(range(1024), [rank // 8 for rank in range(1024)])
    lots = [routes.lot("shard", at) for at in range(3000)]
    found = [routes.route(77, 9, audience, [lot % 128][: lot % 3], lot) for lot in lots]
    assert len({child for route in found for child in route.children}) <= 10
    assert len({route.parent for route in found} - {None}) <= 10


def test_overlaps_are_the_ranges_that_two_ranks_or_more_want():
    groups = [([0], {"x": {"f": [(0, 5), (8, 9)]}}), ([1, 2], {"x": {"f": [(3, 8)]}})]
    found = [
        [(a, b, each.audiences[n]) for a, b, n in each.ranges["x"]["f"]]
        for each in routes.find_overlaps(groups)
    ]
    assert found == [[(3, 5, [0, 1, 2])], [(3, 5, [0, 1, 2]), (5, 8, [1, 2])]]
    assert without([(0, 5), (8, 9), (10, 14)], [(1, 2), (4, 11)]) == [(0, 1), (2, 4), (11, 14)]


def test_a_file_is_named_once_however_many_nodes_have_it():
    scans = [{"f": [(0, 9)], "g": [(0, 4)]} for _ in range(128)]
    scans[5]["f"] = [(0, 2), (6, 9)]
    groups = group_scans(scans)
    assert sorted(name for _, files in groups for name in files) == ["f", "f", "g"]
    holdings, everyone = Holdings(groups), list(range(128))
    assert holdings.with_some("f", 1, 4) == holdings.with_all("f", 6, 8) == everyone
    assert (
        holdings.with_all("f", 1, 4) == holdings.with_some("f", 2, 6) == everyone[:5] + everyone[6:]
    )
    assert holdings.with_some("g", 4, 5) == holdings.with_some("h", 0, 1) == []


def test_a_large_job_shares_only_long_ranges_and_whole_files():
    record = namedtuple("Record", "name size")
    short = [(at << 17, (at << 17) + (1 << 16)) for at in range(300)]
    long, whole = (1 << 29, 1 << 30), (0, 99)
    blocks = {record("f", 1 << 30): [*short, long], record("g", 99): [whole]}
    assert routes.to_announce(blocks, 8) == {"f": [*short, long], "g": [whole]}
    assert routes.to_announce(blocks, 1024) == {"f": [long], "g": [whole]}
