"""Turns objects into typed trees and tensors, and back. It does no I/O on a store.

Imports point down this list:

- `handlers/`: one file for each kind of value, with its save and its load.
- `save/` and `load/`: the walks over objects and trees, which call the handlers.
- `objects`: the caller's `objs`, and the modules and parameter names in it.
- `module_view`: a module's state dict without the prefixes of DDP and other wrappers.
- `reachable`: the modules and optimizers behind a wrapper.
- `tensors`: the blocks that this rank holds of a tensor, and tests for shared memory.
- `registry`: `register_type`.
- `handler`: the `Handler` interface, and the table that finds one for a value or a tag.
- `wrappers`: `PerRank`, `RNGState` and `Sharded`.
- `modes`: runs the user's code in the caller's modes.
- `records`: the data that this package and the pipeline exchange.
"""

from ckptmgr.state import handlers  # noqa: F401  (fills the table before any walk uses it)
