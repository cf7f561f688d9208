"""A training job of the model test: a forked process with one manager, which takes orders."""

import errno
import logging
import os
import signal
import stat
import traceback
from dataclasses import dataclass, field
from multiprocessing import Pipe

import numpy as np
import torch

from ckptmgr import CheckpointError, CheckpointManager
from tests.soak import SoakError, require
from tests.soak.disks import space_used

KEEP = 2
REVERIFY_EVERY = 3
CONFIG = {"reverify_every": REVERIFY_EVERY}
FROZEN = ("base", "table")
#: Each object is one tensor of this many equal floats, and so one shard.
LENGTH = 256
_PATIENCE = 120


def payload(value):
    """What the shard of an object with that value ends in."""
    return np.full(LENGTH, value, np.float32).tobytes()


def objects(values):
    state = {name: {"w": torch.full((LENGTH,), float(value))} for name, value in values.items()}
    return state | {"model": torch.nn.ParameterDict(state["model"])}


@dataclass
class Faults:
    """What goes wrong during one order. Both kinds strike where a file or folder is synced."""

    #: By location, how many bytes of shards fit.
    room: dict = field(default_factory=dict)
    #: The process gets SIGKILL at this sync, counted from 1.
    kill_at: int = 0

    def sync(self, descriptor):
        self.kill_at -= 1
        if self.kill_at == 0:
            os.kill(os.getpid(), signal.SIGKILL)
        if self.room and stat.S_ISREG(os.fstat(descriptor).st_mode):
            path = os.readlink(f"/proc/self/fd/{descriptor}")
            for location, room in self.room.items():
                if path.startswith(f"{location}/") and space_used(location) > room:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@dataclass(frozen=True)
class Outcome:
    value: object = None
    #: The class and text of ckptmgr's error from the order, and from the `wait` after it.
    error: str = ""
    mirror_error: str = ""
    killed: bool = False


class Job:
    def __init__(self, path, mirrors):
        self._orders, theirs = Pipe()
        self._pid = os.fork()
        if self._pid == 0:
            try:
                self._orders.close()
                _serve(theirs, path, mirrors)
            except EOFError:
                pass
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(1)
        theirs.close()

    def order(self, verb, *args, faults=None):
        """Call a method of `_Trainer`. When this returns, the job writes nothing."""
        self._orders.send((verb, args, faults or Faults()))
        require(self._orders.poll(_PATIENCE), f"{verb} hangs")
        try:
            return self._orders.recv()
        except EOFError:
            pid, self._pid = self._pid, None
            if os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) != -signal.SIGKILL:
                raise SoakError(f"{verb} crashed; its traceback is above") from None
            return Outcome(killed=True)

    def kill(self):
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
            self._pid = None
        self._orders.close()


class _Trainer:
    def __init__(self, manager):
        self.manager = manager
        self.pin, self.unpin, self.delete = manager.pin, manager.unpin, manager.delete

    def save(self, step, values, in_background):
        if in_background:
            return self.manager.save_async(objects(values), step=step).result().number
        return self.manager.save(objects(values), step=step).number

    def resume(self):
        state = objects(dict.fromkeys(("model", *FROZEN), -1))
        resumed = self.manager.resume(state)
        held = {name: state[name]["w"].detach().numpy().tobytes() for name in state}
        return resumed and (resumed.step, held)

    def tidy(self):
        self.manager.gc(older_than=0)
        self.manager.prune()


def _serve(orders, path, mirrors):
    logging.disable()
    manager = CheckpointManager(path, keep=KEEP, mirrors=mirrors, config=CONFIG, progress=False)
    trainer = _Trainer(manager)
    while True:
        verb, args, faults = orders.recv()
        os.fsync = os.fdatasync = faults.sync
        value, error = _attempt(getattr(trainer, verb), *args)
        mirror_error = "" if verb == "resume" else _attempt(manager.wait)[1]
        if mirror_error or faults.room:
            # This stops the retries of a failed copy, which would run while the model looks.
            _attempt(manager.close)
        orders.send(Outcome(value, error, mirror_error))


def _attempt(function, *args):
    try:
        return function(*args), ""
    except CheckpointError as error:
        return None, f"{type(error).__name__}: {error}"
