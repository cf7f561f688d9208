import random

import pytest

from ckptmgr.pipeline.load.peers import routes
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
