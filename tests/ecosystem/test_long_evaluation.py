"""The long version of tests/test_evaluation.py."""

import pytest

from tests.support.evaluation import train_and_evaluate


@pytest.mark.parametrize(("kind", "kills"), [("s3", 16), ("disk", 40)])
def test_every_checkpoint_is_scored_and_the_best_survives_many_kills(
    kind, kills, request, tmp_path
):
    train_and_evaluate(request.getfixturevalue(f"{kind}_store"), tmp_path, kills, seed=1)
