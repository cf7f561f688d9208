import pytest
import torch

from ckptmgr import CheckpointManager
from ckptmgr.state import registry


@pytest.fixture
def manager(tmp_path):
    with CheckpointManager(tmp_path / "run", process_group=False) as manager:
        yield manager


@pytest.fixture(autouse=True)
def _own_registry_and_seed():
    torch.manual_seed(0)
    before = [(table, dict(table)) for table in (registry.REGISTERED, registry.BY_NAME)]
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
