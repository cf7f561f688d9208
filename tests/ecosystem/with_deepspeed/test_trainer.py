"""Transformers' Trainer under DeepSpeed, on two processes."""

import pytest

from tests.integrations.conftest import launch  # noqa: F401
from tests.integrations.transformers_shows import goes_on_from_the_bucket

pytestmark = pytest.mark.timeout(600)


@pytest.mark.parametrize(("stage", "lora"), [(3, False), (3, True), (2, False)])
def test_a_killed_job_goes_on_from_the_bucket_and_exports(launch, s3_store, tmp_path, stage, lora):  # noqa: F811
    goes_on_from_the_bucket(launch, s3_store, tmp_path, stage, lora)
