"""Kills saving processes at random moments, and checks that no acknowledged checkpoint is lost.

Each victim is forked from this process, resumes, and saves, pins, prunes and collects until it
gets SIGKILL. It reports each save that returned.
"""

import json
import os
import random
import signal
import time
import traceback
from collections import Counter
from dataclasses import dataclass, field
from datetime import timedelta
from itertools import count
from pathlib import Path

import torch

from ckptmgr import CheckpointManager, keep_last
from tests.soak import SoakError
from tests.support.runs import leftovers
from tests.support.stores import Store

KEEP = 2
# Several shards for each object, so that a kill can fall between two files.
CONFIG = {"shard_size": 1 << 20}
AUDIT_EVERY = 25


def state_at(step):
    """Every value follows from the step, so a mix of two saves cannot pass."""
    ramp = torch.arange(150_000, dtype=torch.float32)
    return {
        "model": {f"layer{i}": ramp * (i + 1) + step for i in range(3)},
        "frozen": {"table": ramp.clone()},
        "step": step,
    }


def check_state(state, step, where):
    expected = state_at(step)
    is_same = state["step"] == step and all(
        torch.equal(state[name][key], tensor)
        for name in ("model", "frozen")
        for key, tensor in expected[name].items()
    )
    if not is_same:
        raise SoakError(f"{where} does not hold the values of step {step}")


def train(manager, chance, report):
    """The victim. It never returns."""
    state = state_at(-1)
    resumed = manager.resume(state)
    if resumed:
        check_state(state, resumed.step, resumed.path)
    report("ready")
    for step in count(resumed.step + 1 if resumed else 0):
        if chance.random() < 0.3:
            saved = manager.save_async(state_at(step), step=step).result()
        else:
            saved = manager.save(state_at(step), step=step)
        report("saved", saved.number, saved.id)
        chore = chance.random()
        if chore < 0.1:
            manager.pin(saved)
            report("pinned", saved.number, saved.id)
        elif chore < 0.2:
            manager.gc(timedelta(0))
        elif chore < 0.3:
            manager.prune()


@dataclass
class Soak:
    """One run in one store, and all that its victims have acknowledged."""

    store: Store
    cache: Path
    chance: random.Random
    ids: dict = field(default_factory=dict)
    pinned: set = field(default_factory=set)
    top: int = -1
    save_seconds: float = 0.1
    tally: Counter = field(default_factory=Counter)

    def __post_init__(self):
        self.judge = self.manager(cache_dir=False)
        self.backend = self.store.open()
        # This also imports, once for all victims, what the verbs load on demand.
        for step in range(4):
            began = time.monotonic()
            saved = self.judge.save(state_at(step), step=step)
            self.save_seconds = time.monotonic() - began
            self.note("saved", saved.number, saved.id)
        self.judge.resume(state_at(0))

    def manager(self, cache_dir):
        return CheckpointManager(
            self.store.url,
            keep=keep_last(KEEP),
            cache_dir=cache_dir,
            config=CONFIG,
            progress=False,
            **self.store.kwargs,
        )

    def kill_one(self):
        seed, share = self.chance.random(), self.chance.random()
        source, sink = os.pipe()
        if (victim := os.fork()) == 0:
            self._be_victim(seed, sink)
        os.close(sink)
        with open(source) as reports:
            try:
                reports.readline()
                time.sleep(3 * share * self.save_seconds)
            finally:
                os.kill(victim, signal.SIGKILL)
                status = os.waitpid(victim, 0)[1]
            if os.waitstatus_to_exitcode(status) != -signal.SIGKILL:
                raise SoakError("A victim failed before it was killed; its traceback is above")
            for line in reports:
                self.note(*json.loads(line))
        self.tally["kills"] += 1
        self.check()
        if self.tally["kills"] % AUDIT_EVERY == 0:
            self.audit()

    def note(self, event, number, checkpoint_id):
        if event == "pinned":
            self.pinned.add(number)
            return
        if number <= self.top:
            raise SoakError(f"A save got the number {number}, though {self.top} had been used")
        self.ids[number], self.top = checkpoint_id, number
        self.tally["acknowledged saves"] += 1

    def check(self):
        """Only newer checkpoints may have pushed an acknowledged one out, and none a pinned one."""
        listed = {checkpoint.number: checkpoint for checkpoint in self.judge.list()}
        for number, checkpoint_id in self.ids.items():
            if number in listed and listed[number].id == checkpoint_id:
                continue
            is_due = sum(other > number for other in listed) >= KEEP and number not in self.pinned
            if number in listed or not is_due:
                raise SoakError(f"Checkpoint {number} is lost; the run has {sorted(listed)}")
        self.ids = {number: self.ids[number] for number in self.ids if number in listed}
        for number, checkpoint in listed.items():
            check_state(self.judge.load(number), checkpoint.step, checkpoint.path)
        names = [entry.name.split(".") for entry in self.backend.list("")]
        top = max(int(name[1]) for name in names if name[1].isdigit())
        self.tally["kills that left an unfinished save"] += top > max(self.top, *listed)
        self.top = top
        for number in [number for number in listed if listed[number].pinned][:-1]:
            self.judge.unpin(number)
            self.pinned.discard(number)

    def audit(self):
        # A request that the last victim had sent may still be landing.
        for _ in range(3):
            self.judge.gc(timedelta(0))
            if not (left := leftovers(self.backend)):
                return self.check()
        raise SoakError(f"gc left {left}")

    def close(self):
        self.judge.close()
        self.backend.close()

    def _be_victim(self, seed, sink):
        def report(*event):
            os.write(sink, json.dumps(event).encode() + b"\n")

        try:
            train(self.manager(self.cache), random.Random(seed), report)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)


def soak(store, kills, seed, cache):
    """Returns what happened, by kind. Raises SoakError if a promise was broken."""
    # A forked child cannot use the thread pool that it inherits from torch.
    torch.set_num_threads(1)
    run = Soak(store, cache, random.Random(f"{seed} {store.kind}"))
    try:
        for done in range(1, kills + 1):
            run.kill_one()
            if done % 100 == 0:
                print(f"{store.kind}: {done} of {kills} kills", flush=True)
        run.audit()
    finally:
        run.close()
    return run.tally
