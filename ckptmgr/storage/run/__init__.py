"""A run in one location, and the operations that change it.

- `run`: `Run`, with claim, prune, delete, pin and gc.
- `pruning`: applies a retention rule.
- `space`: frees what a full disk can spare, and names the rest.
- `scores`: adds late metrics, safely against a concurrent prune.
- `pins`: pins a checkpoint, safely against a concurrent prune.
"""
