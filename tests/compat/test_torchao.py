"""The names of torchao that ckptmgr/_compat/torchao.py relies on."""

import pytest
import torch

from ckptmgr._compat import torchao as compat

pytest.importorskip("torchao")


def test_a_float8_weight_has_its_values_in_tensor_and_a_precomputed_scale():
    from torchao.float8.fsdp_utils import WeightWithDynamicFloat8CastTensor

    values = torch.ones(2)
    weight = WeightWithDynamicFloat8CastTensor(values, None, torch.float8_e4m3fn, torch.ones(()))
    assert compat.wrapped_weight(weight) is values
    assert weight.__tensor_flatten__()[0] == ["_tensor", compat.DERIVED]
    compat.forget_derived(weight)
    assert weight.__tensor_flatten__()[0] == ["_tensor"]


def test_low_bit_states_have_codes_a_flat_scale_and_perhaps_a_qmap():
    from torchao.optim import adam

    for name in compat.BLOCKWISE_STATES:
        state = getattr(adam, name).zeros((4, 256), block_size=128)
        assert compat.is_blockwise_state(type(state)) and state.scale.shape == (8,)
        assert set(state.__tensor_flatten__()[0]) - {compat.LOOKUP_TABLE} == {"codes", "scale"}
