"""Runs the command in this process, since each import of torch costs seconds."""

import io
import json
import sys
from dataclasses import dataclass

import pytest

from ckptmgr.cli.app import run


@dataclass
class Result:
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out, parse_constant=lambda name: pytest.fail(f"{name} is no JSON"))

    def is_error(self, status, *words):
        """It failed with that status and one line, which has all those words."""
        lines = self.err.splitlines()
        assert (self.status, len(lines)) == (status, 1), self
        return lines[0].startswith("error: ") and all(word in lines[0] for word in words)


class Keyboard(io.StringIO):
    """A terminal's input. `answer` is the text typed, or a function that gives it."""

    def __init__(self, answer):
        super().__init__()
        self.answer = answer

    def isatty(self):
        return True

    def readline(self):
        return self.answer() if callable(self.answer) else self.answer


@pytest.fixture
def cli(capsys, monkeypatch):
    def call(*args, answer=None):
        monkeypatch.setattr(sys, "stdin", io.StringIO() if answer is None else Keyboard(answer))
        capsys.readouterr()
        status = run([str(arg) for arg in args])
        return Result(status, *capsys.readouterr())

    return call


@pytest.fixture
def flags():
    """The options that open a Store."""

    def of(store, flag="-o"):
        pairs = [f"{key}={json.dumps(value)}" for key, value in store.storage_options.items()]
        return [word for pair in pairs for word in (flag, pair)]

    return of


@pytest.fixture
def run_path(tmp_path):
    """Five small checkpoints, at steps 0 to 400. The one numbered 1 has the lowest loss."""
    import torch

    from ckptmgr import CheckpointManager

    with CheckpointManager(tmp_path / "run") as manager:
        for at, loss in enumerate([0.9, 0.1, 0.5, float("nan"), 0.7]):
            objs = {"model": {"w": torch.full((64, 8), float(at))}, "epoch": at}
            manager.save(objs, step=100 * at, metrics={"loss": loss})
    return tmp_path / "run"
