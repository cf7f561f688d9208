"""The loaders that Accelerate prepares and that Fabric sets up.

- `accelerate`, `fabric`: a handler for each.
- `epochs`: records how an epoch of Accelerate's loader began, and replays that.

Their models, optimizers and schedulers need no handlers of their own.
"""

from ckptmgr.state.handlers.prepared import accelerate, fabric

__all__ = ["accelerate", "fabric"]
