"""The states that the benchmark saves."""

import torch

_LAYER = [(768,), (768,), (768, 2304), (2304,), (768, 768), (768,)]
_LAYER += [(768,), (768,), (768, 3072), (3072,), (3072, 768), (768,)]
REFERENCE_BYTES = 1_493_259_264


def gpt2_shapes(scale=1.0):
    """The parameters of GPT-2 small, with fewer rows if `scale` is below 1."""
    shapes = [(50257, 768), (1024, 768), *12 * _LAYER]
    return [(max(round(rows * scale), 1), *rest) for rows, *rest in shapes]


def reference(scale=1.0, copies=1):
    """GPT-2 small with Adam's two moments: 438 float32 tensors of random values, 1.49 GB."""
    one = [torch.rand(shape) for shape in gpt2_shapes(scale) * 3]
    more = [tensor + copy for copy in range(1, copies) for tensor in one]
    return {f"tensor.{i}": tensor for i, tensor in enumerate(one + more)}


def trainable(scale=1.0, device="cpu"):
    """The reference state as a module and its AdamW."""
    model = torch.nn.ParameterList([torch.rand(shape) for shape in gpt2_shapes(scale)]).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    for p in model:
        moments = {name: torch.rand_like(p) for name in ("exp_avg", "exp_avg_sq")}
        optimizer.state[p] = {"step": torch.tensor(1.0), **moments}
    return {"model": model, "optimizer": optimizer}


def tensors_of(objs):
    state = objs["optimizer"].state
    return [t.detach() for p in objs["model"] for t in (p, *state[p].values())]


def change(tensors):
    """Give every element another value, so that no save can reuse anything."""
    torch._foreach_add_(list(tensors), 1.0)


def nbytes(state):
    return sum(tensor.nbytes for tensor in state.values())


def checked_load(load, state, target):
    """A contender that times `load` into `target`, and makes sure that it filled in `state`."""

    def contender():
        torch._foreach_zero_(list(target.values()))
        seconds = load()
        if not all(torch.equal(target[key], state[key]) for key in state):
            raise SystemExit(f"{load} gave other values than were saved")
        return seconds

    return contender


def copy_into(target, loaded):
    torch._foreach_copy_(list(target.values()), [loaded[key] for key in target])
