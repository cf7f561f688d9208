"""Lightning's `DeepSpeedStrategy`, on two processes, with its check for a GPU lifted."""

import pytest

from tests.ecosystem.lightning_shows import assert_exact_restart
from tests.ecosystem.with_deepspeed.lightning_net import Net
from tests.integrations import conftest

launch = conftest.launch
pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore:::lightning")]


@pytest.mark.parametrize("strategy", ["zero3", "zero2"])
def test_a_killed_job_goes_on_from_the_bucket(launch, s3_store, tmp_path, strategy):
    assert_exact_restart(launch, s3_store, tmp_path, Net, strategy=strategy)
