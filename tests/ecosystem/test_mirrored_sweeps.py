"""The sweeps of late metrics and rollbacks with a mirror, on the backends that take longer."""

import pytest

from tests.storage.replication.test_merging import *  # noqa: F403


@pytest.fixture(params=["disk", "rename"])
def kind(request):
    return request.param
