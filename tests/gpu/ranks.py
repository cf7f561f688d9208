"""FSDP2 with tied weights behind a wrapper, as large training stacks hand it over."""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

import ckptmgr
from ckptmgr import CheckpointManager, StateMismatchError
from tests.gpu import devices
from tests.support.training import assert_same


class Wrapper:
    def __init__(self, model):
        self.state_dict, self.load_state_dict = model.state_dict, model.load_state_dict


def make_objs(seed, device, mesh=None):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(10, 4), nn.Linear(4, 4), nn.Linear(4, 10, bias=False))
    model.to(device)[2].weight = model[0].weight
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    replicated = torch.full((5000,), float(seed)).to(device)
    return {"model": Wrapper(model), "optimizer": optimizer, "replicated": replicated}


def local(tensor):
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def train(objs, *steps):
    for step in steps:
        for parameter in objs["optimizer"].param_groups[0]["params"]:
            parameter.grad = parameter.detach() * (step + 1)
        devices.stall(parameter.device)
        objs["optimizer"].step()
        objs["replicated"].add_(1)
    return objs


def on_host(objs):
    """This rank's rows of the weights and the moments."""
    tensors = list(objs["model"].state_dict().values())
    for state in objs["optimizer"].state.values():
        tensors += [state["exp_avg"], state["exp_avg_sq"]]
    return [local(tensor).cpu() for tensor in tensors]


def save_and_resume(rank, folder):
    """Saves in each way. Gives the rows that the last checkpoint should hold of this rank."""
    devices.prepare()
    device = torch.device("cuda", rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    mesh = DeviceMesh.from_group(dist.group.WORLD, "cuda")
    unbroken = on_host(train(make_objs(0, device, mesh), 0, 1, 2))
    with CheckpointManager(folder) as manager:
        for options in (None, {}, {"overlap": True}):
            objs = train(make_objs(0, device, mesh), 0, 1)
            manager.save(objs) if options is None else manager.save_async(objs, **options)
            on_host(train(objs, 7))
            if devices.REAL:  # A collective of the training's, beside the background save.
                dist.all_reduce(torch.ones(1, device=device))
            manager.resume(objs := make_objs(1, device, mesh))
            assert devices.holds(objs["replicated"], 2)
            saved = on_host(objs)
            assert_same(on_host(train(objs, 2)), unbroken)
        for unlike in (objs["replicated"].add_(rank), torch.full((9,), rank).to(device)):
            try:
                manager.save({"unlike": unlike})
            except (StateMismatchError, ckptmgr.CoordinationError) as error:
                assert "differs between rank 0 and rank 1" in str(error)
            else:
                raise AssertionError("replicas that differ were saved")
    return saved


def resume_alone(folder):
    devices.prepare()
    CheckpointManager(folder).resume(objs := make_objs(1, devices.gpu()))
    return on_host(objs)
