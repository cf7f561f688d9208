"""Each private name of Fabric that ckptmgr uses. A failure here names the one that moved."""

import torch
from torch.utils.data import DataLoader

from ckptmgr._compat import fabric
from tests.state.handlers.test_prepared import set_up


def test_original_module_and_forward_module():
    model = torch.nn.Linear(1, 1)
    wrapped, _ = set_up(model, torch.optim.SGD(model.parameters()))
    assert fabric.unwrapped(wrapped) is model is getattr(wrapped, fabric.FORWARD_ATTRIBUTE)


def test_dataloader_and_num_iter_calls():
    wrapped = set_up(loader := DataLoader(range(2)))
    assert fabric.is_loader(wrapped) and fabric.base_loader(wrapped) is loader
    fabric.set_loops_begun(wrapped, 3)
    list(wrapped)
    assert fabric.loops_begun(wrapped) == 4


def test_sampler_and_sampler_list():
    from lightning.fabric.utilities.distributed import DistributedSamplerWrapper

    sampler = DistributedSamplerWrapper(inner := [4, 5], 1, 0, shuffle=False)
    assert fabric.is_sampler(sampler) and fabric.inner_sampler(sampler) is inner
    with fabric.keeping_order(sampler, [5, 4]):
        assert list(sampler) == [5, 4]
    assert list(sampler) == fabric.drawn_order(sampler) == [4, 5]
