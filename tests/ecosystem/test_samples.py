"""What the adapters stored resumes in every later version."""

import pytest

from tests.integrations import conftest
from tests.samples.frameworks import JOBS, assert_goes_on

launch = conftest.launch


@pytest.mark.parametrize("name", [name for name in JOBS if "zero" not in name])
def test_a_stored_run_goes_on_with_its_losses(launch, tmp_path, name):
    assert_goes_on(launch, name, tmp_path)
