"""Adapters for training frameworks. Provisional.

- `lightning`: `ManagedCheckpoint`, a callback in place of Lightning's `ModelCheckpoint`.
- `torchtitan`: `Checkpointer`, in place of torchtitan's checkpoint manager.
- `transformers`: `attach`, which makes a Transformers `Trainer` save to a manager.
- `_lightning_strategies`, `_lightning_rng`, `_lightning_paths`: each strategy's large state; the
  generators; a resume, and Lightning's own calls that take a path.
- `_transformers_hooks`, `_transformers_state`, `_transformers_folders`, `_transformers_pretrained`:
  the wrappers of the Trainer's methods; its state as objects; its local folders; `Pretrained`.
- `_transformers_renamed`: the weights that the Trainer's own load passes over.
- `_transformers_setup`: the setups that are refused.
- `_torchtitan_state`: torchtitan's containers as objects.
- `_common`: background saves, and the checkpoints that a run starts from.
"""
