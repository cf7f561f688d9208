import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckptmgr_aio import AioHandle, FastFileWriter, PyFileWriter, device, tensors
from ckptmgr_aio.buffers import aligned_buffer
from ckptmgr_aio.device import DeviceCopier, chunks, pin
from tests.support.aio import BLOCK, properties

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@properties
@given(shape=st.lists(st.integers(0, 6), max_size=4), limit=st.integers(8, 400))
def test_chunks_cover_a_tensor_once_within_the_limit(shape, limit):
    target, source = torch.zeros(shape, dtype=torch.float64), torch.rand(shape)
    for target_part, source_part in chunks(target, source, limit):
        assert 0 < target_part.nbytes <= limit
        target_part += source_part
    assert torch.equal(target, source.double())


def test_parameters_and_inference_tensors_are_filled_with_a_cast():
    with torch.inference_mode():
        frozen = torch.zeros(4, 3)
    source = torch.rand(3, 4).half().T
    for target in (frozen, torch.nn.Parameter(torch.zeros(4, 3))):
        DeviceCopier(["cpu"]).to_device(target, source)
        assert torch.equal(target, source.float())


def test_a_copy_never_broadcasts():
    with pytest.raises(ValueError, match="shape"):
        DeviceCopier([]).to_host(torch.zeros(2, 3), torch.zeros(3))


def test_memory_that_the_cpu_cannot_address_goes_through_the_bounce_buffer(tmp_path, monkeypatch):
    """The path of GPU tensors, with a CPU tensor standing in for one."""
    monkeypatch.setattr(tensors, "tensor_bytes", lambda value, **_: tensors.DeviceMemory(value))
    source = torch.randint(256, (3 * BLOCK + 5,), dtype=torch.uint8)
    target = torch.zeros_like(source)
    with AioHandle(BLOCK) as handle:
        handle.pwrite(source, tmp_path / "file", 7, validate=True)
        handle.pread(target, tmp_path / "file", 7)
    assert torch.equal(target, source)
    for kind in (FastFileWriter, PyFileWriter):
        with kind(tmp_path / "file") as writer:
            writer.write_tensors([source])
        assert (tmp_path / "file").read_bytes() == source.numpy().tobytes()


@needs_cuda
@pytest.mark.parametrize("pinned", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_cuda_copies_follow_queued_work_with_any_strides(monkeypatch, pinned, dtype):
    monkeypatch.setattr(device, "CHUNK_BYTES", BLOCK)
    source = torch.zeros(300, 400, device="cuda").T
    torch.cuda._sleep(100_000_000)
    source.uniform_()
    host = torch.empty(400, 300, dtype=dtype, pin_memory=pinned)
    back = torch.empty_like(source)
    copier = DeviceCopier([source.device])
    copier.to_host(host, source)
    copier.to_device(back, host)
    assert torch.equal(host, source.cpu().to(dtype))
    assert torch.equal(back, source)


@needs_cuda
def test_cuda_tensors_are_written_and_read(tmp_path):
    source = torch.rand(1_000_001, device="cuda")
    target = torch.zeros_like(source)
    with AioHandle(BLOCK) as handle:
        handle.pwrite(source, tmp_path / "file")
        handle.pread(target, tmp_path / "file")
    assert torch.equal(target, source)


@needs_cuda
def test_pin_registers_memory_until_undone():
    torch.cuda.init()
    view = aligned_buffer(BLOCK)
    tensor, unpin = torch.frombuffer(view, dtype=torch.uint8), pin(view)
    assert tensor.is_pinned()
    unpin()
    assert not tensor.is_pinned()
