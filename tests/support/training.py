"""A small model to train, and exact comparisons of what it holds."""

import copy
import subprocess
import sys
import textwrap
from pathlib import Path

import torch
from torch import nn

ROOT = Path(__file__).parents[2]


def make_objs(seed=0, width=16):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(8, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2)
    )
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), lr=0.01)}


def backward(objs, seed=0):
    objs["optimizer"].zero_grad()
    batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(seed))
    objs["model"](batch).square().mean().backward()


def train(objs, steps=1):
    for step in range(steps):
        backward(objs, step)
        objs["optimizer"].step()
    return objs


def state_of(objs):
    """A deep copy of everything that the objects would save."""
    states = {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in objs.items()}
    return copy.deepcopy(states)


def assert_same(found, expected, path="state"):
    if isinstance(expected, torch.Tensor):
        assert found.dtype == expected.dtype and torch.equal(found, expected), path
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys(), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), path
        for i, item in enumerate(expected):
            assert_same(found[i], item, f"{path}[{i}]")
    else:
        assert found == expected, path


def flip_bit(path, at=-1):
    """Damage a file, and no other that is linked to it."""
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.unlink()
    path.write_bytes(data)


def run_script(folder, source, *args, **options):
    """Run a script of its own, with no `__main__` guard, in a fresh interpreter."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(source))
    command = [sys.executable, script, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, **options)
