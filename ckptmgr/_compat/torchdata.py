"""The private names of torchdata's `StatefulDataLoader`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckptmgr._compat.torch import private

#: Of a loader: its iterator, or None if it has made none.
iterator = private("_iterator", "torchdata")
#: Of a loader with an iterator: whether that has reached the end of its epoch.
is_finished = private("_iterator._finished", "torchdata")


def drop_iterator(loader: Any) -> None:
    """Undo the start of an epoch that `state_dict` made on its own."""
    private("_initial_iter_for_state_dict", "torchdata")(loader)  # setting it would never fail
    loader._iterator = None
    loader._initial_iter_for_state_dict = False


#: Of a loader: whether `state_dict` made its iterator, which the next `iter` will return.
has_unused_iterator = private("_initial_iter_for_state_dict", "torchdata")
#: Of a loader: what gives the indices of each batch.
index_sampler = private("_index_sampler", "torchdata")
#: Of a loader with an iterator: how many batches that has given, and the seed of its workers.
batches_given = private("_iterator._num_yielded", "torchdata")
base_seed = private("_iterator._base_seed", "torchdata")


@contextmanager
def making_iterator(loader: Any, sampler: Any, generator: Any) -> Iterator[None]:
    """An iterator that is made or reset within takes its indices and its seed from these."""
    name = "sampler" if loader.batch_sampler is None else "batch_sampler"
    fields = vars(loader)  # a loader refuses `setattr` for its samplers
    before = {name: fields[name], "generator": loader.generator}
    if iterator(loader) is not None:
        index_sampler(loader._iterator)  # setting it would never fail
        loader._iterator._index_sampler = sampler
    fields.update({name: sampler, "generator": generator})
    try:
        yield
    finally:
        fields.update(before)
