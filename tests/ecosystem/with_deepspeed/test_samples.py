"""What was stored of DeepSpeed's engines resumes in every later version."""

import json
from functools import partial

import pytest

from ckptmgr import CheckpointManager
from tests.ecosystem.with_deepspeed.engines import make_engine
from tests.ecosystem.with_deepspeed.lightning_net import Net
from tests.integrations import conftest
from tests.samples.frameworks import ENGINE, FOLDER, assert_goes_on, values_of
from tests.support.processes import run_ranks

launch = conftest.launch
pytestmark = pytest.mark.timeout(600)


def resumed(rank):
    CheckpointManager(FOLDER / "engine").resume({"model": (engine := make_engine(ENGINE, seed=1))})
    return values_of(engine)


def test_an_engine_gets_what_was_saved():
    assert run_ranks(1, resumed) == [json.loads((FOLDER / "engine.json").read_text())]


def test_lightning_goes_on_with_its_losses(launch, tmp_path):
    assert_goes_on(partial(launch, cls=Net), "lightning_zero2", tmp_path)


def test_the_trainer_goes_on_with_its_losses(launch, tmp_path):
    assert_goes_on(launch, "trainer_zero2", tmp_path)
