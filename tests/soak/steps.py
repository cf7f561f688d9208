"""The steps of the model test, and the seeded walk through them.

A step is a method of `Walk` with a weight. It acts, has the model check the disks, and checks what
it promises itself. Another kind of run subclasses `Walk` for its steps and its job, and `Model` for
its locations. The seed fixes the steps; the job's threads may still move a kill by a sync or two.
"""

import gc
import itertools
import math
import random
import shutil
from collections import deque

import torch

from ckptmgr import CheckpointManager
from tests.soak import SoakError, require
from tests.soak.disks import flip_bit, space_used
from tests.soak.job import FROZEN, LENGTH, REVERIFY_EVERY, Faults, Job, objects, payload
from tests.soak.model import Model, Save

# A checkpoint's shards with their headers.
_CHECKPOINT_BYTES = 3 * (4 * LENGTH + 150)
# Roughly the syncs of a save up to its publish, and with its copy and its prunes.
_SYNCS_TO_PUBLISH, _SYNCS = 16, 70


def step(weight):
    def mark(method):
        method.weight = weight
        return method

    return mark


class Walk:
    def __init__(self, folder, seed):
        _warm_up(folder / "warm-up")
        self.model, self.chance = Model(folder), random.Random(seed)
        self.serial = itertools.count()
        self.job = None
        self.start(self.model.node)

    def weights(self):
        methods = {name: getattr(type(self), name) for name in dir(type(self))}
        return {name: each.weight for name, each in methods.items() if hasattr(each, "weight")}

    def new_job(self):
        return Job(self.model.node, [self.model.mirror])

    def start(self, node):
        """Kill the job, and resume in a new process on `node`. False if the job cannot go on."""
        model = self.model
        if self.job is not None:
            self.job.kill()
        model.node, model.history = node, frozenset()
        model.flipped = dict.fromkeys(model.flipped, 0)
        self.job, before = self.new_job(), dict(model.held)
        outcome, allowed = self.job.order("resume"), model.resumable()
        found = outcome.value and outcome.value[0]
        require(found in allowed, f"The resume gave step {found}, not {allowed}. {outcome.error}")
        model.check()
        require(model.held == before, "A resume changed the run")
        model.history = model.winning_history()
        self.generation_seen = max((head.generation for head in model.heads()), default=-1)
        if found is None and model.is_mirror_down:
            require(outcome.error.startswith("Storage"), f"The mirror is down, but {outcome}")
            return False
        if found is None and model.heads():
            require(outcome.error.startswith("Corrupt"), f"All is damaged, but {outcome}")
            model.tally["runs with no sound checkpoint"] += 1
            self.start_afresh()
            return True
        require(not outcome.error, outcome.error)
        self.values = {name: next(self.serial) for name in FROZEN}
        if found is not None:
            self.values = model.saves[found].values
            right = {name: payload(value) for name, value in self.values.items()}
            require(outcome.value[1] == right, f"The resume of step {found} gave wrong values")
            is_split = any(head.step not in model.history for head in model.heads())
            model.tally["resumes that met two histories"] += is_split
            is_late = any(s > found and model.copies(s) for s in model.history)
            model.tally["resumes that fell back"] += is_late
        return True

    @step(30)
    def save(self, faults=None, *, job=None, values=None, may_fail=False, mirror_may_fail=False):
        model, step = self.model, next(self.serial)
        values = self.values | {"model": step} | (values or {})
        model.history |= {step}
        model.saves[step] = Save(values, model.history)
        top = max((head.number for head in model.heads()), default=-1)
        in_background = self.chance.random() < 0.3
        outcome = (job or self.job).order("save", step, values, in_background, faults=faults)
        model.check()
        if outcome.killed:
            return outcome
        if outcome.error:
            require(may_fail and "No space left" in outcome.error, outcome.error)
            model.tally["saves refused by a full disk"] += 1
            return outcome
        saved = model.held[model.node].get(step)
        require(saved and saved.number == outcome.value > top, f"Step {step} is not the newest")
        require(saved.generation > self.generation_seen, "The resume did not raise the generation")
        model.tally["acknowledged saves"] += 1
        model.count_save(model.node)
        if outcome.mirror_error:
            require(mirror_may_fail or model.damage(saved), outcome.mirror_error)
        else:
            require(step in model.held[model.mirror], f"wait returned with step {step} unmirrored")
            model.count_save(model.mirror)
        return outcome

    @step(3)
    def save_nan(self):
        for _ in range(self.chance.randint(1, 3)):
            self.save(values={"model": math.nan})

    @step(3)
    def change_a_frozen_shard(self):
        self.values = self.values | {self.chance.choice(FROZEN): next(self.serial)}

    @step(4)
    def kill_during_a_save(self):
        syncs = self.chance.choice([_SYNCS_TO_PUBLISH, _SYNCS])
        outcome = self.save(Faults(kill_at=self.chance.randint(1, syncs)))
        self.model.tally["kills during a save or a copy"] += outcome.killed
        self.start(self.chance.choice([self.model.node] * 3 + self.model.nodes))

    @step(2)
    def restart(self):
        self.start(self.model.node)

    @step(3)
    def restart_on_another_disk(self):
        self.start(self.chance.choice([n for n in self.model.nodes if n != self.model.node]))

    @step(2)
    def train_while_the_mirror_is_down(self):
        """From any disk, however old. Its saves take numbers that the mirror may have too."""
        model, unmounted = self.model, self.model.mirror.with_name("unmounted")
        self.job.kill()
        model.mirror.mkdir(exist_ok=True)
        model.mirror.rename(unmounted)
        model.mirror.symlink_to("nowhere")
        model.is_mirror_down = True
        if self.start(self.chance.choice(model.nodes)):
            for _ in range(self.chance.randint(1, 3)):
                self.save(mirror_may_fail=True)
        self.job.kill()
        model.mirror.unlink()
        unmounted.rename(model.mirror)
        model.is_mirror_down = False
        self.start(self.chance.choice(model.nodes))

    @step(1)
    def lose_the_disk(self):
        self.wipe(self.model.node)
        self.start(self.model.node)

    @step(5)
    def save_with_a_full_mirror(self):
        """This is what leaves a disk with checkpoints that the mirror lacks."""
        self.save(Faults({self.model.mirror: -1}), mirror_may_fail=True)

    @step(3)
    def save_on_a_full_disk(self):
        """It fails, unless a prune that is overdue makes room."""
        self.save(Faults({self.model.node: self.room(self.model.node)}), may_fail=True)

    @step(3)
    def save_with_room_for_one_more(self):
        """It reuses nothing, so whatever killed writers left must give way."""
        self.values = {name: next(self.serial) for name in FROZEN}
        self.save(Faults({self.model.node: self.room(self.model.node) + _CHECKPOINT_BYTES}))

    @step(5)
    def flip_a_bit(self):
        model, where = self.model, self.chance.choice(self.model.locations)
        if copies := sorted(model.held[where].values(), key=lambda copy: copy.number)[-3:]:
            copy = self.chance.choice([*copies, copies[-1]])
            if names := sorted(copy.files.keys() - model.damage(copy) - {"manifest.json"}):
                name = self.chance.choice(names)
                bit = self.chance.randrange(8 * len(copy.files[name]))
                model.flipped[where, flip_bit(copy.folder / name, bit)] = REVERIFY_EVERY - 1
                model.accept(where)

    @step(0.5)
    def start_afresh(self):
        self.wipe(*self.model.held)
        self.start(self.model.node)

    @step(0.5)
    def wipe_under_the_job(self):
        self.wipe(*self.model.held)

    @step(1)
    def recreate_under_the_job(self):
        """Another run takes the place, and its checkpoint gets the number of this job's last."""
        model = self.model
        last = max((copy.number for copy in model.held[model.node].values()), default=0)
        self.wipe(*model.held)
        if last:
            (model.node / f"checkpoint.{last - 1}.tmp").mkdir(parents=True)
        other = self.new_job()
        try:
            self.save(job=other, values={name: next(self.serial) for name in FROZEN})
            model.foreign |= model.history
        finally:
            other.kill()

    @step(3)
    def pin_or_unpin(self):
        if copy := self.any_copy():
            verb = "unpin" if copy.pinned else "pin"
            self.chore(verb, copy.number, unpinned=copy.step if copy.pinned else None)
            pins = [each.pinned for each in self.model.copies(copy.step)]
            require(copy.pinned not in pins, f"After {verb}, {copy.folder} has the pins {pins}")

    @step(1)
    def delete(self):
        if (copy := self.any_copy()) and not any(c.pinned for c in self.model.copies(copy.step)):
            self.chore("delete", copy.number, deleted=copy.step)
            require(not self.model.copies(copy.step), f"{copy.folder} is left after delete")

    @step(1)
    def collect_and_prune(self):
        self.chore("tidy")

    def chore(self, *order, **allowed):
        outcome = self.job.order(*order)
        require(not outcome.error, outcome.error)
        self.model.check(**allowed)

    def any_copy(self):
        """One on the job's disk, and of its history. A pinned one is likelier, so few pile up."""
        model = self.model
        copies = [c for s, c in sorted(model.held[model.node].items()) if s in model.history]
        return self.chance.choice(copies + 3 * [c for c in copies if c.pinned] or [None])

    def room(self, where):
        """What the checkpoints there take up, without the files of unfinished saves."""
        return space_used(*(copy.folder for copy in self.model.held[where].values()))

    def wipe(self, *locations):
        for where in locations:
            shutil.rmtree(where, ignore_errors=True)
        model = self.model
        model.accept(*locations)
        model.flipped = {key: n for key, n in model.flipped.items() if key[0] not in locations}
        if not any(model.held.values()):
            model.history, model.saves, self.generation_seen = frozenset(), {}, -1


def walk(folder, steps, seed, kind=Walk):
    """Take that many steps by chance, or the named ones. Returns what happened, by kind."""
    run, recent = kind(folder, seed), deque(maxlen=15)
    if isinstance(steps, int):
        weights = run.weights()
        steps = random.Random(seed).choices(list(weights), list(weights.values()), k=steps)
    try:
        for index, name in enumerate([*steps, "restart"]):
            recent.append(name)
            getattr(run, name)()
            if index % 1000 == 999:
                print(f"model: {index + 1} of {len(steps)} steps", flush=True)
    except SoakError as error:
        raise SoakError(f"{error}\nSeed {seed}, step {index}, after {', '.join(recent)}") from None
    finally:
        run.job.kill()
    return run.model.tally


def _warm_up(folder):
    """Import what the verbs load on demand, once for all jobs."""
    # A forked child cannot use the thread pool that it inherits from torch.
    torch.set_num_threads(1)
    with CheckpointManager(folder / "path", keep=1, mirrors=[folder / "mirror"]) as manager:
        manager.save_async(objects({"model": 0}))
        manager.resume(objects({"model": 0}))
    # Or each job's first collection would copy all the memory that it shares with this process.
    gc.freeze()
