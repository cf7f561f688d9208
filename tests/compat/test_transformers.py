"""The private names of Transformers that ckptmgr uses."""

from types import SimpleNamespace

import pytest

from ckptmgr import ConfigError
from ckptmgr._compat.transformers import METHODS, wrap_methods


def test_the_trainer_has_each_method_that_is_wrapped():
    trainer = pytest.importorskip("transformers").Trainer
    assert [name for name in METHODS.values() if not hasattr(trainer, name)] == []


def test_a_missing_method_is_named_and_none_is_replaced():
    trainer = SimpleNamespace(train=print)
    with pytest.raises(ConfigError, match=r"no Trainer\._save_checkpoint"):
        wrap_methods(trainer, train=str, write=str)
    assert trainer.train is print
