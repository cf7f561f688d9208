"""What the promises allow: which checkpoint a resume takes, and what a step may do to a disk."""

import math
from collections import Counter
from dataclasses import dataclass

from tests.soak import require
from tests.soak.disks import copies_in
from tests.soak.job import KEEP, payload


@dataclass(frozen=True)
class Save:
    """A save that was begun. `history` has the steps of its ancestors, and its own."""

    values: dict
    history: frozenset

    @property
    def has_nan(self):
        return math.isnan(self.values["model"])


class Model:
    """A run on the disks of several nodes and in one mirror. The job is on one node at a time."""

    def __init__(self, folder):
        self.nodes = [folder / f"node{index}" for index in range(3)]
        self.node, self.mirror = self.nodes[0], folder / "mirror"
        self.is_mirror_down = False
        self.saves = {}
        #: The steps that another run saved in this one's place, while the job was running.
        self.foreign = set()
        #: By location, its copies when it was last looked at.
        self.held = {location: {} for location in (*self.nodes, self.mirror)}
        #: By location and damaged content, how many more saves may still reuse that file.
        self.flipped = {}
        #: The steps that the running job continues.
        self.history = frozenset()
        self.tally = Counter()

    @property
    def locations(self):
        """Those that the job sees."""
        return (self.node,) if self.is_mirror_down else (self.node, self.mirror)

    def copies(self, step):
        return [self.held[where][step] for where in self.locations if step in self.held[where]]

    def heads(self):
        held = (self.held[where].values() for where in self.locations)
        return [max(copies, key=lambda copy: copy.number) for copies in held if copies]

    def winning_history(self):
        heads = self.heads()
        ancestors = {step for head in heads for step in self.saves[head.step].history - {head.step}}
        tips = [(head.generation, head.step) for head in heads if head.step not in ancestors]
        return self.saves[max(tips)[1]].history if tips else frozenset()

    def resumable(self):
        """What a resume may give: the newest of the winning history with a sound copy of each file.

        None stands for no checkpoint. Another run's may have been taken for a losing branch.
        """
        history, allowed = self.winning_history(), []
        for step in sorted(history, reverse=True):
            if (copies := self.copies(step)) and not set.intersection(*map(self.damage, copies)):
                allowed.append(step)
                if step not in self.foreign or step == max(history):
                    return allowed
        return [*allowed, None]

    def damage(self, copy):
        """The names of its files in which a bit was flipped."""
        where = copy.folder.parent
        return {name for name, data in copy.files.items() if (where, data) in self.flipped}

    def count_save(self, where):
        for key in self.flipped:
            self.flipped[key] -= key[0] == where

    def accept(self, *locations):
        """Take over what the test itself did there."""
        self.held |= {where: copies_in(where) for where in locations}

    def check(self, *, deleted=None, unpinned=None):
        """Look at the disks after the job has worked, and judge each change."""
        before = dict(self.held)
        self.accept(*self.locations)
        for where in self.locations:
            old, new = before[where], self.held[where]
            for step in old.keys() & new.keys():
                require(old[step].files == new[step].files, f"{new[step].folder} was changed")
                is_kept = new[step].pinned >= old[step].pinned or step == unpinned
                require(is_kept, f"{new[step].folder} has lost its pin")
            for step in new.keys() - old.keys():
                self._check_new(new[step], where)
            for step in old.keys() - new.keys() - {deleted}:
                self._check_pruned(old[step], new, is_pinned=old[step].pinned and step != unpinned)

    def _check_new(self, copy, where):
        require(copy.step in self.history, f"{copy.folder} is a copy from a losing branch")
        for name, value in self.saves[copy.step].values.items():
            shards = [data for file, data in copy.files.items() if file.startswith(f"{name}.")]
            require(len(shards) == 1, f"{copy.folder} lacks the shard of {name}")
            if (where, shards[0]) in self.flipped:
                is_allowed = self.flipped[where, shards[0]] > 0
                require(is_allowed, f"{copy.folder} reuses a damaged {name} that was due a check")
                self.tally["shards that shared damage until their check"] += 1
            else:
                require(shards[0].endswith(payload(value)), f"{copy.folder} holds a wrong {name}")

    def _check_pruned(self, copy, left, is_pinned):
        require(not is_pinned, f"{copy.folder} was pruned though pinned")
        require(copy.step in self.history, f"{copy.folder} was pruned from a losing branch")
        newer = [self.saves[step] for step in left.keys() & self.history if step > copy.step]
        require(len(newer) >= KEEP, f"{copy.folder} is lost, with {len(newer)} newer ones there")
        is_last_good = not self.saves[copy.step].has_nan and all(s.has_nan for s in newer)
        if is_last_good and self.damage(copy):
            # It may give way to an older one without NaN.
            is_last_good = all(self.saves[step].has_nan for step in left)
        require(not is_last_good, f"{copy.folder} was pruned, and all newer ones hold NaN")
        self.tally["pruned copies"] += 1
