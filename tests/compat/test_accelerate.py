"""Each undocumented part of Accelerate that ckptmgr uses. A failure names the one that moved."""

import pytest
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from ckptmgr._compat import accelerate, torchdata
from tests.state.handlers.test_prepared import prepare

pytestmark = pytest.mark.filterwarnings("ignore:.*set_vital")


def test_the_classes_of_loaders_and_of_the_seedable_sampler():
    loader = prepare(DataLoader(range(2), shuffle=True), use_seedable_sampler=True)
    assert accelerate.is_prepared_loader(loader) and not accelerate.is_dispatcher(loader)
    assert accelerate.is_seedable(loader.batch_sampler.sampler)
    assert accelerate.is_dispatcher(prepare(DataLoader(range(2)), dispatch_batches=True))


def test_dataloader_references_iteration_and_dl_state_dict():
    next(iter(loader := prepare(DataLoader(range(2)))))
    assert accelerate.is_in_epoch(loader)
    accelerate.set_position(loader, {"a": 1}, 4)
    assert not accelerate.is_in_epoch(loader) and loader.state_dict() == {"a": 1}
    list(loader)
    assert accelerate.epoch(loader) == 5


@pytest.mark.parametrize("dispatch", [False, True])
def test_a_loop_calls_iter_of_base_dataloader_by_name(dispatch):
    loader = prepare(DataLoader(range(2)), dispatch_batches=dispatch)
    accelerate.supply_batches(loader, lambda: iter(DataLoader([7])))
    assert [batch.tolist() for batch in loader] == [[7]]


def test_torchdatas_index_sampler_base_seed_and_num_yielded():
    loader = StatefulDataLoader(range(4))
    loader.state_dict()
    assert torchdata.has_unused_iterator(loader) and type(torchdata.base_seed(loader)) is int
    torchdata.drop_iterator(loader)
    with torchdata.making_iterator(loader, [[3, 1]], None):
        batches = iter(loader)
    assert next(batches).tolist() == [3, 1] and torchdata.batches_given(loader) == 1
    assert torchdata.index_sampler(loader) is loader.batch_sampler
