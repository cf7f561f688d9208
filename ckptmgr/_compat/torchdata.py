"""The private names of torchdata's `StatefulDataLoader`."""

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
