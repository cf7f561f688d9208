"""The history in a manifest: the saves that came before it, and the branches that lost to it."""

from collections.abc import Mapping
from typing import Annotated

import msgspec
from msgspec.structs import replace

# These bound a manifest's size, however often the run is restarted. The oldest entries go first.
MAX_WRITERS = 64
MAX_LOSING = 256

Spans = Mapping[str, tuple[int, int]]
"""For each writer, the first and the last number of some of its saves."""


class History(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A version vector. Its methods take another checkpoint by that one's history.

    A writer is one manager from one resume to the next. Its saves form a line, so the highest
    number stands for them all. The ancestry follows the run, not the weights: after a resume of an
    older number, the checkpoints that were passed over are still part of it.
    """

    writer: str
    generation: Annotated[int, msgspec.Meta(ge=0)]
    #: The highest number of each writer in this history, this checkpoint's own included.
    ancestry: dict[str, int]
    #: Up to this number, `ancestry` may lack writers.
    horizon: int = -1
    losing: dict[str, tuple[int, int]] = {}

    @property
    def number(self) -> int:
        """The number that the checkpoint was saved under."""
        return self.ancestry.get(self.writer, -1)

    def includes(self, other: "History") -> bool:
        return other.number <= self.ancestry.get(other.writer, -1)

    def may_include(self, other: "History") -> bool:
        return other.number <= self.ancestry.get(other.writer, self.horizon)

    def rejects(self, other: "History") -> bool:
        """Whether `other` is known to be on a losing branch."""
        first, last = self.losing.get(other.writer, (0, -1))
        return first <= other.number <= last and not self.includes(other)

    def merged(self, other: "History") -> "History":
        """With `other` and its ancestors among its own."""
        mine = self.ancestry
        return replace(
            self.rejecting(other.losing),
            generation=max(self.generation, other.generation),
            ancestry=mine | {w: max(n, mine.get(w, n)) for w, n in other.ancestry.items()},
            horizon=max(self.horizon, other.horizon),
        )

    def branch_of(self, other: "History") -> Spans:
        """The saves that lead to `other` and are not in this history, and those that it rejects."""
        branch = {
            writer: (self.ancestry.get(writer, -1) + 1, last)
            for writer, last in other.ancestry.items()
            if last > self.ancestry.get(writer, -1 if writer == other.writer else self.horizon)
        }
        return joined(branch, other.losing)

    def rejecting(self, spans: Spans) -> "History":
        """With those of `spans` that are not its own ancestors on a losing branch."""
        losing = {
            writer: (max(first, self.ancestry.get(writer, -1) + 1), last)
            for writer, (first, last) in joined(self.losing, spans).items()
            if last > self.ancestry.get(writer, -1)
        }
        return replace(self, losing=losing)

    def continued(self, writer: str, number: int) -> "History":
        """The history of the next save."""
        return replace(self, writer=writer, ancestry=self.ancestry | {writer: number})

    def trimmed(self) -> "History":
        """Within the limits of a manifest."""
        writers = sorted(self.ancestry.items(), key=lambda item: (item[0] == self.writer, item[1]))
        losing = sorted(self.rejecting({}).losing.items(), key=lambda item: item[1][1])
        return replace(
            self,
            ancestry=dict(writers[-MAX_WRITERS:]),
            horizon=max([self.horizon, *(last for _, last in writers[:-MAX_WRITERS])]),
            losing=dict(losing[-MAX_LOSING:]),
        )


def unknown_history(checkpoint_id: str, number: int) -> History:
    """For a checkpoint that records none: it is its own writer, and may follow any lower number."""
    writer = checkpoint_id[:16]
    return History(writer=writer, generation=0, ancestry={writer: number}, horizon=number - 1)


def joined(spans: Spans, more: Spans) -> dict[str, tuple[int, int]]:
    """For each writer, the span that covers both."""
    result = dict(spans)
    for writer, (first, last) in more.items():
        known = result.get(writer, (first, last))
        result[writer] = min(first, known[0]), max(last, known[1])
    return result
