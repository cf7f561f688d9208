import threading

import pytest

from ckptmgr.storage.io.transfer import Transfer


class Gate:
    """Holds calls until it is opened, and can make them fail."""

    def __init__(self):
        self.reached, self._open, self.error = threading.Event(), threading.Event(), None

    def guard(self, function):
        def guarded(*args, **options):
            self.reached.set()
            assert self._open.wait(60)
            if self.error is not None:
                raise self.error
            return function(*args, **options)

        return guarded

    def open(self, error=None):
        self.error = error
        self._open.set()


@pytest.fixture
def gate_at(monkeypatch):
    gates = []

    def gate_at(owner, name):
        gates.append(Gate())
        monkeypatch.setattr(owner, name, gates[-1].guard(getattr(owner, name)))
        return gates[-1]

    yield gate_at
    for gate in gates:
        gate.open()


@pytest.fixture
def writes(gate_at):
    """A gate before every write of a checkpoint's files."""
    return gate_at(Transfer, "write")
