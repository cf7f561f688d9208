"""Records what a loader of Accelerate's leaves out of its state dict, and replays it.

That dict only counts batches. It lacks the generators from which the epoch's order was drawn, and
those from which the batch was made that Accelerate fetches ahead.
"""

import random
import zlib
from array import array
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset

from ckptmgr._compat import accelerate, torchdata
from ckptmgr.errors import StateMismatchError
from ckptmgr.state.handler import BY_TAG, has_methods
from ckptmgr.state.handlers.generators import generator_kind, get_state, set_state
from ckptmgr.state.handlers.loaders import has_epoch

States = dict[str, tuple[str, Any]]
"""By name, the kind and the state of each generator."""

#: Where a loop is: within an epoch, at its last batch, or between two epochs.
WITHIN, LAST, BETWEEN = "within", "last", "between"


def parts_of(base: Any) -> dict[str, Any]:
    """A loader's samplers and datasets, at any depth of wrapping, by their attribute paths."""
    parts = {"sampler": torchdata.index_sampler(base), "dataset": base.dataset}
    queue = list(parts.items())
    for path, part in queue:
        for name in ("dataset",) if path.startswith("dataset") else ("batch_sampler", "sampler"):
            inner = getattr(part, "__dict__", {}).get(name)
            if inner is not None and not any(inner is known for known in parts.values()):
                parts[f"{path}.{name}"] = inner
                queue.append((f"{path}.{name}", inner))
    return parts


def _generators_of(base: Any) -> dict[str, Any]:
    found = {"loader": base.generator} | {
        f"{path}.{name}": value
        for path, part in parts_of(base).items()
        for name, value in getattr(part, "__dict__", {}).items()
    }
    return {name: value for name, value in found.items() if BY_TAG["generator"].claims(value)}


def _states(generators: Mapping[str, Any]) -> States:
    return {name: (generator_kind(each), get_state(each)) for name, each in generators.items()}


def _global_states() -> States:
    return {
        "python": ("python", random.getstate()),
        "numpy": ("numpy_legacy", np.random.get_state(legacy=False)),
        "torch": ("torch:cpu", torch.get_rng_state()),
    }


def _set_states(base: Any, states: States) -> None:
    if "torch" in states:
        random.setstate(states["python"][1])
        np.random.set_state(states["numpy"][1])
        torch.set_rng_state(states["torch"][1])
    for name, generator in _generators_of(base).items():
        if name in states:
            set_state(generator, states[name][1])


class Order:
    """Stands in for a loader's sampler within its iterator, and notes what that has given."""

    def __init__(self, base: Any) -> None:
        self._sampler = torchdata.index_sampler(base)
        #: Found beforehand: workers ask for indices while this hides the loader's own sampler.
        self.generators = _generators_of(base)
        self._replay: Iterator[Any] | None = None
        #: The generators before the epoch's first index, or None if that is yet to come.
        self.start: States | None = None
        #: How often the sampler was asked, and a checksum of its answers.
        self.asked, self.checksum = 0, 0

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        # A generator, so that it does not matter how many iterators a loader makes and drops.
        replay, self._replay = self._replay, None
        yield from replay or self._draw()

    def _draw(self) -> Iterator[Any]:
        self.start = _global_states() | _states(self.generators)
        self.asked, self.checksum = 1, 0
        for batch in self._sampler:
            with suppress(TypeError, OverflowError):  # Other keys have no stable bytes.
                keys: Any = [batch] if isinstance(batch, Integral) else batch
                indices = array("q", keys)
                self.checksum = zlib.crc32(indices, self.checksum)
            yield batch
            self.asked += 1

    def replay(self, asked: int, checksum: int) -> bool:
        """Draw as far as before, and keep that for the next iterator. False if it differs."""
        rest = self._draw()
        drawn = list(islice(rest, asked))
        self._replay = chain(drawn, rest)
        return (self.asked, self.checksum) == (asked, checksum)


class Recorder:
    """Supplies the batches of one prepared loader, on the thread of the training loop.

    It takes no random number that the loader alone would not take, except that a first order
    which was drawn within `prepare`, as it is with workers, is drawn again.
    """

    def __init__(self, loader: Any) -> None:
        self._loader, self._base = loader, accelerate.base_loader(loader)
        self._order = None if keeps_own_order(self._base) else Order(self._base)
        #: The generators before the iterator was made, and whether it drew its seed from them.
        self._start: States | None = None
        self._drew_seed = False
        #: The generators before the last fetch, if that ran in this process.
        self._ahead: States | None = None
        #: After a resume: where the saved loop was, and what the next loop gets.
        self._resumed: tuple[str, Iterator[Any]] | None = None

    @classmethod
    def of(cls, loader: Any) -> "Recorder":
        """The loader's recorder. A new one sees the epochs that begin from here on."""
        if not isinstance(recorder := accelerate.supplier(loader), cls):
            accelerate.supply_batches(loader, recorder := cls(loader))
        return recorder

    @property
    def phase(self) -> str:
        if self._resumed is not None:
            return self._resumed[0]
        if not accelerate.is_in_epoch(self._loader):
            return BETWEEN
        return LAST if self._loader.end_of_dataloader else WITHIN

    @property
    def saw_start(self) -> bool:
        """Whether it knows how the present epoch began."""
        return self._start is not None or (self._order is not None and bool(self._order.start))

    def __call__(self) -> Iterator[Any]:
        """Begin a loop."""
        if self._resumed is not None:
            (phase, batches), self._resumed = self._resumed, None
            if phase == LAST:  # Accelerate does not count an epoch that gives no batch.
                self._loader.set_epoch(accelerate.epoch(self._loader) + 1)
            return batches
        base, generator = self._base, self._base.generator
        self._drew_seed = not _is_untouched(base)
        if not self._drew_seed:  # It was made within `prepare`, and has drawn its seed there.
            generator = torch.Generator().manual_seed(torchdata.base_seed(base))
            torchdata.drop_iterator(base)
        self._start = _global_states() | _states(_generators_of(base))
        if self._order is not None:
            self._order.generators = _generators_of(base)
        with self._making_iterator(generator):
            return self._fetch(iter(base))

    def _making_iterator(self, generator: Any) -> AbstractContextManager[None]:
        sampler = torchdata.index_sampler(self._base) if self._order is None else self._order
        return torchdata.making_iterator(self._base, sampler, generator)

    def _fetch(self, batches: Iterator[Any]) -> Iterator[Any]:
        generators = _generators_of(self._base)
        while True:
            if not self._base.num_workers:
                self._ahead = _global_states() | _states(generators)
            try:
                batch = next(batches)
            except StopIteration:
                return
            yield batch

    def record(self) -> dict[str, Any]:
        """What `restore` needs beside the state dict. `generators` has `States` by moment."""
        parts, order = parts_of(self._base), self._order
        moments = {"now": _states(_generators_of(self._base))}
        record = {
            "phase": self.phase,
            "epoch": int(accelerate.epoch(self._loader)),
            "epochs": {path: int(part.epoch) for path, part in parts.items() if has_epoch(part)},
            "seeds": {p: s.initial_seed for p, s in parts.items() if accelerate.is_seedable(s)},
            "generators": moments,
        }
        if self.phase != WITHIN:
            return record
        if order is not None and order.start is not None:
            moments["start"], record["order"] = order.start, [order.asked, order.checksum]
        elif self._start is not None:
            moments["start"], record["drew_seed"] = self._start, self._drew_seed
        if self._ahead is not None:
            moments["ahead"] = self._ahead
        return record

    def restore(self, state: Any, record: Mapping[str, Any], where: str) -> None:
        """Put the loader where it was. The global generators are left as they are."""
        loader, base, phase = self._loader, self._base, record["phase"]
        moments, outside = record["generators"], _global_states()
        if phase == LAST and accelerate.is_dispatcher(loader):  # It fails on an empty epoch.
            phase, record = BETWEEN, {**record, "epoch": record["epoch"] + 1}
        self._order = None if self._order is None else Order(base)
        self._start, self._ahead = moments.get("start"), None
        self._drew_seed = record.get("drew_seed", False)
        try:
            accelerate.set_position(loader, state, record["epoch"])
            self._set_epochs(record)
            if phase == WITHIN:
                loader.set_epoch(record["epoch"])  # A seedable sampler may have counted on.
            _set_states(base, moments.get("start", {}))
            if self._order is not None and "order" in record:
                self._replay(self._order, record["order"], where)
            base.load_state_dict(state)
            with self._making_iterator(base.generator if self._drew_seed else torch.Generator()):
                base.state_dict()  # This makes the iterator, at the saved position.
                batches = self._fetch(iter(base)) if phase == WITHIN else iter(())
            _set_states(base, moments.get("ahead", {}))
            ahead = list(islice(batches, 1))
            self._resumed = None if phase == BETWEEN else (phase, chain(ahead, batches))
            if phase != WITHIN:
                self._set_epochs(record)
        finally:
            _set_states(base, outside | moments["now"])

    def _replay(self, order: Order, saved: list[int], where: str) -> None:
        if not order.replay(*saved):
            raise StateMismatchError(
                f"{where} was saved within an epoch, whose order the sampler does not give again. "
                "The dataset, the batch size or the number of processes has changed, or the "
                "sampler has a hidden state. To begin a new epoch, leave the loader out of objs."
            )

    def _set_epochs(self, record: Mapping[str, Any]) -> None:
        for path, part in parts_of(self._base).items():
            if path in record["epochs"] and hasattr(part, "set_epoch"):
                part.set_epoch(record["epochs"][path])
            if path in record["seeds"] and accelerate.is_seedable(part):
                part.initial_seed = record["seeds"][path]


def keeps_own_order(base: Any) -> bool:
    """Whether torchdata takes the order from the state of a dataset or of a sampler."""
    sampler = torchdata.index_sampler(base)
    if type(sampler).__module__.startswith("torchdata."):  # It asks the sampler within it.
        sampler = getattr(sampler, "sampler", sampler)
    is_stateful = has_methods(sampler, "state_dict", "load_state_dict")
    return is_stateful or isinstance(base.dataset, IterableDataset)


def _is_untouched(base: Any) -> bool:
    """Whether the next loop would get an iterator that was made earlier, and is at its start."""
    if not torchdata.has_unused_iterator(base):
        return False
    return not torchdata.batches_given(base) and not torchdata.is_finished(base)
