"""The private names of Lightning that ckptmgr uses."""

import inspect
import re

import pytest

pytest.importorskip("lightning")

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from ckptmgr import CheckpointManager, ConfigError
from ckptmgr._compat import lightning as compat
from ckptmgr.integrations.lightning import ManagedCheckpoint


def test_lightning_has_every_name():
    compat.check_names(Trainer(logger=False))


def test_every_private_name_that_is_used_is_checked():
    used = set(re.findall(r"(?<=\w)\.(_[a-z]\w+)", inspect.getsource(compat))) - {"_wants_last"}
    names = (*compat.TRAINER_NAMES, *compat.CALLBACK_NAMES, *sum(compat.MODULE_NAMES.values(), ()))
    used |= {compat.EPOCH_START, compat.NEW_LOADERS, compat.OPEN_LOADERS, compat.SKIP_VALIDATION}
    assert used <= {part for name in names for part in name.split(".")}


def test_a_missing_name_is_reported_before_training_starts(tmp_path, monkeypatch):
    monkeypatch.delattr(ModelCheckpoint, "_find_last_checkpoints")
    callback = ManagedCheckpoint(CheckpointManager(tmp_path))
    trainer = Trainer(logger=False, callbacks=[callback], default_root_dir=tmp_path)
    with pytest.raises(ConfigError, match=r"no ModelCheckpoint\._find_last_checkpoints"):
        callback.setup(trainer, LightningModule(), "fit")
