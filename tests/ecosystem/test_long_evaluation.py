"""The long version of tests/test_evaluation.py."""

import pytest

from tests.support.evaluation import train_and_evaluate


@pytest.mark.parametrize("kind", ["s3", "disk"])
def test_every_checkpoint_is_scored_and_the_best_survives_many_kills(kind, request, tmp_path):
    train_and_evaluate(request.getfixturevalue(f"{kind}_store"), tmp_path, kills=60, seed=1)
