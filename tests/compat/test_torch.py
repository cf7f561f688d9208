"""Each private name of torch that ckptmgr uses. A failure here names the one that moved."""

import importlib
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from ckptmgr import ConfigError
from ckptmgr._compat import torch as compat


def source_of(module):
    with open(importlib.import_module(module).__file__, encoding="utf-8") as file:
        return file.read()


def test_a_name_that_is_gone_raises_and_is_named():
    with pytest.raises(ConfigError, match=r"'_version'.*torch"):
        compat.version(object())


def test_missing_hook_tables_fall_back_to_load_state_dict():
    module = nn.Linear(1, 1)
    del module._state_dict_hooks
    assert not compat.only_copies([module])
    assert compat.has_optimizer_load_hooks(object())
    assert compat.local_tensor(SimpleNamespace(to_local=lambda: 7)) == 7


def test_tensor_version():
    tensor = torch.zeros(1)
    before = compat.version(tensor)
    assert compat.version(tensor.add_(1)) > before


def test_indices_and_values_of_an_uncoalesced_tensor():
    tensor = torch.sparse_coo_tensor([[0, 0]], [1, 2], check_invariants=True)
    assert compat.coo_indices(tensor)().tolist() == [[0, 0]]
    assert compat.coo_values(tensor)().tolist() == [1, 2]


def test_a_modules_own_modules_parameters_buffers_and_metadata():
    model = nn.Sequential(nn.BatchNorm1d(1))
    assert list(compat.submodules(model)) == ["0"]
    assert list(compat.parameters(model[0])) == ["weight", "bias"]
    assert "running_mean" in compat.buffers(model[0])
    assert compat.metadata(model.state_dict())["0"] == {"version": 2}


def test_extra_state_key():
    class Extra(nn.Module):
        def get_extra_state(self):
            return 1

    assert list(map(compat.is_extra_state, nn.Sequential(Extra()).state_dict())) == [True]


def test_save_to_and_load_from_state_dict():
    assert [name for name in compat._METHODS if not hasattr(nn.Module, name)] == []
    assert compat.customizes_load(nn.BatchNorm1d(1))
    assert not compat.customizes_load(nn.Linear(1, 1))


@pytest.mark.parametrize("hook", ["load_state_dict_pre", "load_state_dict_post", "state_dict_post"])
def test_module_hook_tables(hook):
    module = nn.Linear(1, 1)
    assert compat.only_copies([module])
    getattr(module, f"register_{hook}_hook")(lambda *_: None)
    assert not compat.only_copies([module])


@pytest.mark.parametrize("hook", ["pre", "post"])
def test_optimizer_hook_tables(hook):
    optimizer = torch.optim.SGD(nn.Linear(1, 1).parameters())
    assert compat.runs_step_hooks(optimizer)
    assert not compat.has_optimizer_load_hooks(optimizer)
    getattr(optimizer, f"register_load_state_dict_{hook}_hook")(lambda *_: None)
    assert compat.has_optimizer_load_hooks(optimizer)


@pytest.mark.parametrize(("package", "name", "attribute"), compat.WRAPPERS)
def test_wrapper_classes_and_their_attributes(package, name, attribute):
    cls = getattr(importlib.import_module(package), name)
    assert compat.wrapped_attribute(cls) == attribute
    assert f"self.{attribute}" in source_of(cls.__module__)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("fsdp._flat_param", "_fsdp_flattened"),
        ("fsdp.fully_sharded_data_parallel", "._state_dict_config"),
        ("optim.zero_redundancy_optimizer", "self._overlap_with_ddp"),
        ("tensor._api", "._local_tensor"),
        ("tensor.placement_types", f"class {compat.STRIDED_SHARD}("),
        ("_functional_collectives", "class AsyncCollectiveTensor("),
    ],
)
def test_names_on_objects_that_need_a_process_group(module, name):
    assert name in source_of(f"torch.distributed.{module}")


def test_get_default_store_and_privateuse1_backend_name():
    assert callable(compat.store_getter(dist))
    assert compat.custom_backend_name() == "privateuseone"


def test_finding_the_world_imports_no_torch():
    code = (
        "import sys; from ckptmgr.distributed.world import find_world; find_world(None);"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_ddp_notes_on_the_module_what_it_ignores():
    module = torch.nn.Linear(1, 1)
    assert not compat.ignored_by_ddp(module)
    ddp = torch.nn.parallel.DistributedDataParallel
    ddp._set_params_and_buffers_to_ignore_for_model(module, ["bias"])
    assert compat.ignored_by_ddp(module) == {"bias"}, "_ddp_params_and_buffers_to_ignore moved"


def test_a_modules_constructor_makes_its_tables():
    assert not compat.is_initialized(object.__new__(torch.nn.Module))
    assert compat.is_initialized(torch.nn.Module()), "_parameters or _buffers moved"
