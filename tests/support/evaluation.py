"""A trainer and an evaluator in processes of their own, each killed and restarted at random."""

import random
import time
from contextlib import suppress

import torch

from ckptmgr import CheckpointManager, keep_best, keep_last, keep_unscored
from tests.support.processes import _context

RULE = keep_last(1) | keep_best("wer") | keep_unscored("wer")
ENDLESS = 1 << 30
BACKLOG = 10


def wer_of(step):
    return random.Random(step).random()


def _train(store, log, steps, ready):
    """Each line of the log is written after the call that it reports has returned."""
    objs = {"model": {"w": torch.zeros(1000)}}
    with CheckpointManager(store.url, **store.kwargs, keep=RULE) as manager:
        resumed = manager.resume(objs)
        step = resumed.step if resumed else 0
        assert objs["model"]["w"].eq(step).all()
        assert step >= max(steps_in(log / "saved"), default=0)
        ready.send(None)
        while step < steps:
            # On a fast store it would outrun the evaluator by thousands of checkpoints.
            while steps == ENDLESS and step >= len(steps_in(log / "scored")) + BACKLOG:
                time.sleep(0.01)
            step += 1
            objs["model"]["w"] += 1
            manager.save(objs, step=step)
            _note(log / "saved", step)


def _evaluate(store, log, timeout, ready):
    with CheckpointManager(store.url, **store.kwargs, trainer_id="evaluator") as manager:
        manager.latest()
        ready.send(None)
        for checkpoint in manager.follow(unscored="wer", timeout=timeout, interval=0.05):
            step = int(manager.load(checkpoint)["model"]["w"][0])
            assert step == checkpoint.step
            # Before the call, since a kill may come between its effect and its return.
            _note(log / "scored", step)
            manager.set_metrics(checkpoint, {"wer": wer_of(step)})


def _note(path, step):
    with path.open("a") as file:
        file.write(f"{step}\n")


def steps_in(path):
    return set(map(int, path.read_text().split())) if path.exists() else set()


def _start(function, *args):
    ours, theirs = _context.Pipe(duplex=False)
    process = _context.Process(target=function, args=(*args, theirs))
    process.start()
    theirs.close()
    with ours, suppress(EOFError):
        ours.recv()
    return process


def train_and_evaluate(store, log, kills, seed):
    """Kill one of the two `kills` times, let both finish, and check what the run holds."""
    chance = random.Random(seed)
    roles = [(_train, store, log, ENDLESS), (_evaluate, store, log, None)]
    processes = []
    try:
        for role in roles:
            processes.append(_start(*role))
        for kill in range(kills + 2):
            time.sleep(chance.uniform(0.02, 0.3))
            which = chance.randrange(2) if 2 <= kill < kills else kill % 2
            assert processes[which].is_alive(), "It has failed: see its stderr"
            processes[which].kill()
            processes[which].join()
            if kill < kills:
                processes[which] = _start(*roles[which])
        # Not from the log: many kills in a row may each come between a commit and its line.
        with CheckpointManager(store.url, **store.kwargs) as manager:
            steps = max((checkpoint.step for checkpoint in manager.list()), default=0) + 3
        for role in (_train, store, log, steps), (_evaluate, store, log, 0):
            processes.append(_start(*role))
            processes[-1].join(600)
            assert processes[-1].exitcode == 0
    finally:
        for process in processes:
            process.kill()
            process.join()
    assert steps_in(log / "scored") == set(range(1, steps + 1))
    best = min(range(1, steps + 1), key=wer_of)
    with CheckpointManager(store.url, **store.kwargs, keep=RULE) as manager:
        manager.gc(0)
        manager.prune()
        kept = {c.step: c.metrics["wer"] for c in manager.list()}
        assert kept == {step: wer_of(step) for step in (best, steps)}
        assert manager.load(manager.best("wer"))["model"]["w"].eq(best).all()
