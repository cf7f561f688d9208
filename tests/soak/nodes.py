"""Kills and wipes the nodes of a node-local run, and restarts it on others, in another order."""

import itertools
import os
import random
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.peers import Channel
from ckptmgr.storage.backends.disk import DiskBackend
from tests.soak import require
from tests.support import nodes
from tests.support.processes import Died, run_ranks

_STEPS = {
    DiskBackend: ("write", "create", "rename", "remove", "remove_folder"),
    Collective: ("gather", "decide", "scatter"),
    Channel: ("send_bytes",),
}


@dataclass(frozen=True)
class Kill:
    """`rank` dies before that `step` of its second save, or else at a moment after so many `saves`.

    `delay` counts in the time that the last call took, so that it suits a machine of any speed.
    """

    rank: int
    saves: int | None = None
    delay: float = 0.0
    step: int | None = None
    is_async: bool = False


def life(rank, folders, notes, kill):
    """One launch: resume, and save until the kill. The notes are on a disk that no wipe reaches."""

    def die():
        (notes / "died").touch()
        os.kill(os.getpid(), signal.SIGKILL)

    def follow():
        # As a launcher does, a moment later. Until then the others go as far as they can.
        while not (notes / "died").exists():
            time.sleep(0.02)
        time.sleep(0.15)
        os.kill(os.getpid(), signal.SIGKILL)

    # Where every step has a launch of its own, there are few shards.
    config = {"shard_size": 130_000} if kill and kill.step is not None else {}
    manager, began = nodes.open_run(folders[rank], config, keep=1), time.monotonic()
    record = manager.resume(objs := nodes.state_at(-1))
    first = 0 if record is None else record.step + 1
    require(nodes.is_at(objs, first - 1), f"Step {first - 1} was resumed with other values")
    require(first > acknowledged(notes), f"Step {acknowledged(notes)} is lost: got {record}")
    if kill is None:
        return first
    threading.Thread(target=follow, daemon=True).start()
    for step in itertools.count(first):
        if rank == kill.rank and step - first == kill.saves:
            threading.Timer(kill.delay * (time.monotonic() - began), die).start()
        began = time.monotonic()
        if rank == kill.rank and step == first + 1 and kill.step is not None:
            _die_at(kill.step, die)
        nodes.train(objs, step)
        try:
            save = manager.save_async if kill.is_async else manager.save
            saved = save(objs, step=step)
            saved = saved.result() if kill.is_async else saved
        except Exception:
            if not (notes / "died").exists():
                raise
            time.sleep(60)
        (notes / f"acknowledged.{step}").touch()
        if kill.step is not None and step > first:
            return step + 1
    return None


def _die_at(step, die):
    """A loop over files counts with its first two rounds: the later ones leave nothing new."""
    steps, rounds = itertools.count(), Counter()

    def counted(call):
        def wrapper(*args, **options):
            callers = sys._getframe(1), sys._getframe(2)
            rounds[place := tuple((frame.f_code, frame.f_lineno) for frame in callers)] += 1
            if rounds[place] <= 2 and next(steps) == step:
                die()
            return call(*args, **options)

        return wrapper

    for owner, names in _STEPS.items():
        for name in names:
            setattr(owner, name, counted(getattr(owner, name)))


def acknowledged(notes):
    """The last step whose save has returned on any rank."""
    return max((int(path.suffix[1:]) for path in notes.glob("acknowledged.*")), default=-1)


def launch(folders, notes, kill):
    """Whether the kill came."""
    notes.mkdir(exist_ok=True)
    (notes / "died").unlink(missing_ok=True)
    results = run_ranks(len(folders), life, folders, notes, kill)
    died = (notes / "died").exists()
    require(died or not any(isinstance(r, Died) for r in results), f"A rank crashed: {results}")
    return died


def crash_at_steps(folder, victim, steps):
    """Kill one of three nodes at each of these steps of a commit, and wipe it every other time.

    Returns the number of crashes, once a step lies past the commit's end.
    """
    folders, notes = [folder / name for name in "abc"], folder / "notes"
    crashes = 0
    for step in steps:
        if not launch(folders, notes, Kill(victim, step=step)):
            break
        crashes += 1
        if crashes % 2:
            shutil.rmtree(folders[victim])
    launch(folders[::-1], notes, None)
    return crashes


def soak(folder, kills, seed):
    """Each restart leaves out or wipes at most one of the nodes that may hold the newest save."""
    draw, tally = random.Random(seed), Counter()
    notes, pool = folder / "notes", [folder / name for name in "abcd"]
    # For each launch since the last acknowledged save: its nodes, and those of them not wiped.
    holders = []
    for _ in range(kills):
        while True:
            chosen = draw.sample(pool, draw.choice([3, 4]))
            wiped = set(draw.sample(pool, draw.choice([0, 1, 1])))
            if all(len((kept - wiped) & set(chosen)) >= size - 1 for size, kept in holders):
                break
        for each in wiped:
            shutil.rmtree(each, ignore_errors=True)
        holders = [(size, kept - wiped) for size, kept in holders]
        folders = chosen + draw.sample(chosen, draw.choice([0, 0, 1]))
        moment = draw.choice([0, 1, 1, 2]), draw.uniform(0, 1.5)
        kill = Kill(draw.randrange(len(folders)), *moment, is_async=draw.random() < 0.3)
        before = acknowledged(notes)
        require(launch(folders, notes, kill), "The kill did not come")
        holders = [*(holders if acknowledged(notes) == before else ()), (len(chosen), set(chosen))]
        tally.update({"kills": 1, "wipes": len(wiped), "saves": acknowledged(notes) - before})
    launch(pool, notes, None)
    return tally
