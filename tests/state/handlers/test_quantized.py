"""torch's quantized tensors."""

import pytest
import torch

from ckptmgr import StateMismatchError
from tests.state.memory import Memory

pytestmark = pytest.mark.filterwarnings("ignore")


def quantized(dtype, zero_points):
    values = torch.rand(3, 4)
    if zero_points is None:
        return torch.quantize_per_tensor(values, torch.rand(()).item() / 9, 1, dtype)
    return torch.quantize_per_channel(values, torch.rand(3) / 9, zero_points, 0, dtype)


@pytest.mark.parametrize(
    ("dtype", "zero_points"),
    [
        (torch.qint8, None),
        (torch.qint32, None),
        (torch.quint8, torch.arange(3)),
        (torch.quint4x2, torch.rand(3)),
    ],
)
def test_they_load_and_resume_with_their_scales(manager, dtype, zero_points):
    saved, target = quantized(dtype, zero_points), quantized(dtype, zero_points)
    manager.save({"w": saved})
    manager.resume({"w": target})
    for found in (target, manager.load()["w"]):
        assert (found.dtype, found.qscheme()) == (dtype, saved.qscheme())
        assert torch.equal(found.dequantize(), saved.dequantize())


def test_a_dynamically_quantized_model_resumes():
    def build():
        return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4)))

    saved, fresh, batch = build(), build(), torch.rand(2, 4)
    Memory({"model": saved}).resume({"model": fresh})
    assert torch.equal(fresh(batch), saved(batch))


def test_a_plain_target_raises():
    with pytest.raises(StateMismatchError, match="quantized"):
        Memory({"w": quantized(torch.qint8, None)}).resume({"w": torch.zeros(3, 4)})
