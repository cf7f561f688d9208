"""Interleaved rounds, and the tables and verdicts that come of them."""

import gc
import os
import random
import shutil
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
OURS = "ckptmgr"
BENCH = Path(__file__).resolve().parent.parent / ".bench"


def timed(call, *args, **options):
    start = time.perf_counter()
    call(*args, **options)
    return time.perf_counter() - start


def sync(path):
    """Make a file, or a folder with all in it, durable, and drop it from the page cache."""
    for each in [*path.rglob("*"), path] if path.is_dir() else [path]:
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
        finally:
            os.close(descriptor)


def emptied(folder):
    """`folder`, empty, with no work left over for the disk."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    os.sync()
    return folder


def race(contenders, rounds, shuffle=True):
    """The seconds that each contender reports in each round, after one round to warm up."""
    seconds = {name: [] for name in contenders}
    for round_ in range(rounds + 1):
        order = random.Random(round_).sample(list(seconds), len(seconds)) if shuffle else seconds
        for name in order:
            gc.collect()
            seconds[name].append(contenders[name]())
    return {name: times[1:] for name, times in seconds.items()}


def ratio(seconds, one, other):
    """The median over the rounds of one contender's time divided by the other's."""
    return statistics.median(a / b for a, b in zip(seconds[one], seconds[other], strict=True))


@dataclass
class Bench:
    """What one section of the benchmark may use, and what it has found."""

    folder: Path
    rounds: int
    scale: float
    tables: list = field(default_factory=list)
    figures: list = field(default_factory=list)
    grids: list = field(default_factory=list)

    def race(self, title, contenders, rounds=None):
        return self.table(title, race(contenders, rounds or self.rounds))

    def table(self, title, seconds):
        self.tables.append({"title": title, "seconds": seconds})
        print(f"\n{title}")
        for name, times in seconds.items():
            print(f"  {name:<44}{spread(times)}", flush=True)
        return seconds

    def grid(self, title, head, rows):
        self.grids.append(markdown([title, *head], [[k, *map(number, v)] for k, v in rows.items()]))
        print(f"\n{self.grids[-1]}")

    def figure(self, label, value, unit="", *, at_most=None, at_least=None):
        figure = {"label": label, "value": value, "unit": unit}
        self.figures.append(figure | {"at_most": at_most, "at_least": at_least})
        print(f"  {label}: {number(value)}{unit} {' '.join(judged(self.figures[-1]))}", flush=True)

    def against_peers(self, label, seconds, limit=None, ours=OURS):
        """The target of being faster than every contender that is no limit."""
        peers = [name for name in seconds if name not in (ours, limit)]
        best = max(peers, key=lambda peer: ratio(seconds, ours, peer))
        self.figure(f"{label}, time against {best}", ratio(seconds, ours, best), "x", at_most=1)


def number(value):
    return f"{value:.3g}" if abs(value) < 1000 else f"{value:,.0f}"


def markdown(head, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def spread(times):
    return f"{number(statistics.median(times))} s ({number(min(times))} to {number(max(times))})"


def judged(figure):
    """A figure's target and whether it is met, as two texts. Both are empty without a target."""
    for key, sign in (("at_most", 1), ("at_least", -1)):
        if (bound := figure[key]) is not None:
            met = sign * figure["value"] <= sign * bound
            target = f"{key.replace('_', ' ')} {number(bound)}{figure['unit']}"
            return target, "met" if met else "MISSED"
    return "", ""


def memory(name="VmRSS"):
    """This process's resident bytes, or with "VmHWM" their peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(name)) * KIB


def extra_peak(call, *args):
    """The seconds of a call, and the MiB by which it raised this process's memory at most."""
    Path("/proc/self/clear_refs").write_text("5")
    before = memory()
    return timed(call, *args), (memory("VmHWM") - before) / MIB
