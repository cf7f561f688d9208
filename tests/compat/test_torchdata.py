"""Each private name of torchdata that ckptmgr uses. A failure here names the one that moved."""

from types import SimpleNamespace

import pytest
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr import ConfigError
from ckptmgr._compat import torchdata


def test_iterator_and_finished():
    loader = StatefulDataLoader(range(2))
    assert torchdata.iterator(loader) is None
    batches = iter(loader)
    assert torchdata.iterator(loader) is batches
    assert not torchdata.is_finished(loader)
    list(batches)
    assert torchdata.is_finished(loader)


def test_initial_iter_for_state_dict():
    loader = StatefulDataLoader(range(2))
    loader.state_dict()
    torchdata.drop_iterator(loader)
    assert torchdata.iterator(loader) is None
    assert len(list(loader)) == 2


def test_a_name_that_is_gone_raises_and_is_named():
    with pytest.raises(ConfigError, match=r"_initial_iter_for_state_dict.*torchdata"):
        torchdata.drop_iterator(SimpleNamespace(_iterator=None))
