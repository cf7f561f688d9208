"""What must hold on a device. Each scenario takes a folder, and all run in one process."""

import gc
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn

import ckptmgr
from ckptmgr import CheckpointManager, CorruptCheckpointError, RNGState, StateMismatchError
from ckptmgr.pipeline.load.read_plan import ReadPlan
from ckptmgr.pipeline.save.snapshot import Snapshot
from ckptmgr_aio import AioHandle
from ckptmgr_aio import device as copies
from ckptmgr_aio.buffers import aligned_buffer
from tests.gpu.devices import REAL, arriving, gpu, holds, queued, stall
from tests.support import cuda_simulator as simulator
from tests.support.training import assert_same, flip_bit

SCENARIOS = {}


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def simulated(function):
    """A scenario that looks inside the simulator."""
    return function if REAL else scenario(function)


def make_objs(seed=0, fused=True):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 2)).to(gpu())
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=fused)
    return {"model": model, "optimizer": optimizer}


def train(objs, *steps):
    """Made-up gradients. The last update is still queued when this returns."""
    for step in steps:
        generator = torch.Generator().manual_seed(step)
        for parameter in objs["model"].parameters():
            parameter.grad = torch.randn(parameter.shape, generator=generator).to(gpu())
        stall(gpu())
        objs["model"][1].running_mean.add_(1)
        objs["optimizer"].step()
    return objs


def on_host(objs):
    state = objs["optimizer"].state_dict()["state"]
    return {
        "model": {key: value.cpu() for key, value in objs["model"].state_dict().items()},
        "optimizer": {at: {k: v.cpu() for k, v in own.items()} for at, own in state.items()},
    }


def assert_continues(folder, fused=True):
    """The run in `folder` was saved after step 1. Resumed, it must equal one that never stopped."""
    objs = make_objs(seed=1, fused=fused)
    CheckpointManager(folder).resume(objs)
    assert {own["exp_avg"].device for own in objs["optimizer"].state.values()} == {gpu()}
    assert_same(on_host(train(objs, 2)), on_host(train(make_objs(fused=fused), 0, 1, 2)))


def save_in_background(folder, overlap=False, **options):
    objs = train(make_objs(), 0, 1)
    with CheckpointManager(folder, **options) as manager:
        manager.save_async(objs, overlap=overlap)
        on_host(train(objs, 7))
    assert_continues(folder)


def late_overlap(go):
    """Holds back the overlapped copy until `go` is set, or it is plain that it will not be."""
    copy_rest = Snapshot.copy_rest
    return mock.patch.object(Snapshot, "copy_rest", lambda self: (go.wait(0.2), copy_rest(self)))


def small_buffers():
    return mock.patch.multiple(copies, CHUNK_BYTES=512, BUFFER_BYTES=2048)


@scenario
def a_blocking_save_resumes_exactly(folder):
    for fused in (True, False):
        CheckpointManager(folder).save(train(make_objs(fused=fused), 0, 1))
        assert_continues(folder, fused)
    assert ckptmgr.load(folder)["model"]["0.weight"].is_cpu


@scenario
def an_async_save_holds_the_moment_of_its_call(folder):
    save_in_background(folder)


@scenario
def an_overlapped_save_holds_back_the_next_step(folder):
    objs, stepped = train(make_objs(), 0, 1), threading.Event()
    with late_overlap(stepped), CheckpointManager(folder) as manager:
        manager.save_async(objs, overlap=True)
        on_host(train(objs, 7))
        stepped.set()
    assert_continues(folder)


@scenario
def an_overlapped_save_keeps_memory_that_the_training_lets_go(folder):
    objs, dropped = train(make_objs(), 0, 1), threading.Event()
    with late_overlap(dropped), CheckpointManager(folder) as manager:
        manager.save_async(objs, overlap=True)
        for parameter in objs["model"].parameters():
            parameter.data = torch.zeros_like(parameter)
        dropped.set()
    assert_continues(folder)


@scenario
def the_writer_process_stores_the_pinned_snapshot(folder):
    save_in_background(folder, overlap=True, config={"writer": {"decoupled": True}})


@scenario
def a_resume_follows_the_work_queued_on_its_targets(folder):
    manager = CheckpointManager(folder)
    manager.save({"x": torch.ones(100)})
    manager.resume(objs := {"x": queued(5, 100)})
    assert holds(objs["x"], 1)


@scenario
def a_save_and_a_resume_follow_the_callers_own_stream(folder):
    manager = CheckpointManager(folder)
    with torch.cuda.device(gpu()), torch.cuda.stream(torch.cuda.Stream(gpu())):
        manager.save_async({"x": queued(1, 100)})
        manager.resume(objs := {"x": queued(5, 100)})
        assert holds(objs["x"], 1)


@scenario
def any_strides_and_dtypes_move_through_small_buffers(folder):
    def awkward(seed, wide):
        torch.manual_seed(seed)
        image = torch.rand(3, 5, 7, 9).contiguous(memory_format=torch.channels_last)
        return {
            "long": torch.rand(5000).to(gpu()),
            "transposed": torch.rand(300, 20).to(gpu()).T,
            "gaps": torch.rand(50, 60).to(gpu())[::2, 1::3],
            "channels_last": image.to(gpu()),
            "conjugate": torch.rand(9, dtype=torch.complex64).to(gpu()).conj(),
            "flags": (torch.rand(7) > 0.5).to(gpu()),
            "scalar": torch.rand((), dtype=torch.float64).to(gpu()),
            "cast": torch.rand(999).to(gpu(), wide),
            "on_first_device": torch.rand(700).to("cuda:0"),
            "on_host": torch.rand(3),
        }

    saved = awkward(0, torch.bfloat16)
    with small_buffers(), CheckpointManager(folder, config={"incremental": False}) as manager:
        for save in (manager.save, manager.save_async):
            save({"state": saved})
            manager.resume({"state": (found := awkward(1, torch.float32))})
            for key, value in saved.items():
                assert found[key].device == value.device, key
                assert torch.equal(found[key].cpu(), value.cpu().to(found[key].dtype)), key


@scenario
def tied_weights_that_were_stored_twice_resume(folder):
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 10, bias=False)).to(gpu())
    model[1].weight = model[0].weight
    manager, weight = CheckpointManager(folder), torch.rand(10, 4)
    manager.save({"model": {"0.weight": weight, "1.weight": weight.clone()}})
    manager.resume({"model": model})
    assert model[1].weight is model[0].weight and holds(model[0].weight, weight)
    manager.save({"model": {"0.weight": weight, "1.weight": weight + 1}})
    with pytest.raises(StateMismatchError, match="shares its memory"):
        manager.resume({"model": model})


@scenario
def an_expanded_tensor_resumes(folder):
    manager = CheckpointManager(folder)
    manager.save({"x": queued(3, 4).expand(2, 4)})
    manager.resume(objs := {"x": queued(5, 4).expand(2, 4)})
    assert holds(objs["x"], 3)


@scenario
def a_save_waits_for_copies_into_pinned_memory(folder):
    class Offloading:
        def state_dict(self):
            return {"x": arriving(3, 100)}

        def load_state_dict(self, state):
            pass

    with CheckpointManager(folder) as manager:
        manager.save({"x": arriving(1, 100)})
        assert holds(manager.load()["x"], 1)
        manager.save_async({"x": arriving(2, 100)})
        assert holds(manager.load()["x"], 2)
        manager.save({"offloading": Offloading()})
        assert holds(manager.load()["offloading"]["x"], 3)
        manager.save({"array": arriving(4, 100).numpy()[1:]})
        assert (manager.load()["array"] == 4).all()
        assert manager.save({"x": 0}, metrics={"loss": arriving(5, 1)}).metrics == {"loss": 5}
        assert manager.set_metrics(0, {"wer": arriving(6, 1)}).metrics == {"wer": 6}


@scenario
def a_resume_waits_for_copies_into_pinned_memory(folder):
    manager = CheckpointManager(folder)
    manager.save({"x": torch.ones(100)})
    manager.resume(objs := {"x": arriving(5, 100)})
    torch.cuda.synchronize(gpu())
    assert holds(objs["x"], 1)


@scenario
def damaged_checkpoints_leave_nothing_on_the_device(folder):
    manager, objs = CheckpointManager(folder), make_objs()
    paths = [Path(manager.save(train(objs, step)).path) for step in range(4)]
    shards = [next(path.glob("optimizer*.safetensors")) for path in paths]
    for shard in shards[1:]:
        flip_bit(shard)
    used, run = [], ReadPlan.run

    def measured(plan):
        used.append(torch.cuda.memory_allocated(gpu()))
        run(plan)

    gc.collect()
    gc.disable()
    try:
        with mock.patch.object(ReadPlan, "run", measured):
            assert manager.resume(make_objs()).number == 0
        assert used == [used[0]] * 4
        flip_bit(shards[0])
        objs = make_objs()
        gc.collect()
        before = torch.cuda.memory_allocated(gpu())
        for number in (None, 3):
            with pytest.raises(CorruptCheckpointError) as kept:
                manager.resume(objs, number=number)
            assert torch.cuda.memory_allocated(gpu()) == before, kept
    finally:
        gc.enable()


@scenario
def the_devices_random_state_resumes(folder):
    manager = CheckpointManager(folder)
    torch.cuda.manual_seed_all(1)
    saved = torch.cuda.get_rng_state_all()
    manager.save({"rng": RNGState()})
    torch.cuda.manual_seed_all(2)
    manager.resume({"rng": RNGState()})
    assert_same(torch.cuda.get_rng_state_all(), saved)


@scenario
def aio_writes_and_reads_device_and_pinned_tensors(folder):
    path = folder / "file"
    with AioHandle() as handle:
        for value, make in enumerate((queued, arriving), 1):
            handle.pwrite(make(value, 1001), path)
            handle.pread(target := make(5, 1001), path)
            torch.cuda.current_stream(gpu()).synchronize()
            assert holds(target, value)
        handle.pwrite(arriving(3, 1001).untyped_storage(), path)
        handle.pread(target := torch.zeros(1001), path)
        assert holds(target, 3)


@scenario
def memory_is_pinned_until_that_is_undone(folder):
    in_use, view = queued(0, 1), aligned_buffer(4096)
    tensor, unpin = torch.frombuffer(view, dtype=torch.uint8), copies.pin(view)
    assert tensor.is_pinned()
    unpin()
    assert not tensor.is_pinned() and holds(in_use, 0)


@simulated
def a_save_is_right_where_cuda_refuses_to_pin(folder):
    state = {"x": torch.arange(5000.0)}
    refusal = mock.patch.object(simulator.hooks, "refuses_to_pin", True)
    with small_buffers(), refusal, CheckpointManager(folder) as manager:
        manager.save_async({"x": state["x"].to(gpu())})
    assert_same(ckptmgr.load(folder), state)


@simulated
def many_tensors_cost_one_wait_and_no_new_stream(folder):
    state = {str(i): queued(i, 10) for i in range(50)}
    large = {"state": state | {"large": queued(1, 5 << 20)}}

    def cost(call, objs):
        simulator.counts.clear()
        call(objs)
        return dict(simulator.counts)

    with CheckpointManager(folder / "large") as manager:
        manager.save_async({"x": queued(0, 1)})
        assert cost(manager.save_async, large) == {"wait": 1}
        both = {"state": state, "other": torch.ones(3).to("cuda:0")}
        manager.save_async(both)
        assert cost(manager.save_async, both) == {"wait": 2}
    manager = CheckpointManager(folder / "small")
    assert cost(manager.save, {"state": state}) == {"wait": 1, "pinned allocation": 1}
    assert cost(manager.resume, {"state": state}) == {"wait": 4, "pinned allocation": 4}


@simulated
def no_context_is_made_on_a_device_that_is_not_in_use(folder):
    gc.collect()
    torch.cuda.empty_cache()
    objs = {"x": queued(1, 1 << 20), "pinned": arriving(1, 1)}
    simulator.contexts.clear()
    with CheckpointManager(folder, config={"shard_size": 1 << 20}) as manager, AioHandle() as aio:
        manager.save(objs)
        manager.save_async(objs)
        manager.resume(objs)
        aio.free_cpu_locked_tensor(aio.new_cpu_locked_tensor(4096))
    assert simulator.contexts == {1} and torch.cuda.current_device() == 0


@simulated
def mps_is_waited_for_and_used_by_one_thread_at_a_time(folder):
    state = {"host": torch.zeros(9), "device": torch.ones(9).to("mps:0")}
    state["host"].copy_(state["device"], non_blocking=True)
    CheckpointManager(folder).save({"state": state})
    assert holds(ckptmgr.load(folder)["state"]["host"], 1)

    model = nn.ParameterList(torch.full((1 << 16,), float(i)) for i in range(16)).to("mps:0")
    objs = {"model": model, "optimizer": torch.optim.SGD(model.parameters())}
    config = {"shard_size": 1 << 18, "incremental": False, "writer": {"io_multiplier": 4}}
    with CheckpointManager(folder, config=config) as manager:
        manager.save(objs)
        simulator.mps.threads.clear()
        manager.save_async(objs, overlap=True).result()
        assert simulator.mps.threads == {threading.get_ident()}
        for parameter in model:
            parameter.detach().zero_()
        manager.resume(objs)
    assert all(holds(parameter, i) for i, parameter in enumerate(model))
    assert not simulator.mps.collided
