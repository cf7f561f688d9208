"""Adapters for training frameworks. Provisional.

- `lightning`: `ManagedCheckpoint`, a callback in place of Lightning's `ModelCheckpoint`.
- `transformers`: `attach`, which makes a Transformers `Trainer` save to a manager.
- `_lightning_strategies`, `_lightning_rng`, `_lightning_paths`: each strategy's large state; the
  generators; a resume, and Lightning's own calls that take a path.
- `_transformers_folders`: the Trainer's checkpoint to objects, and back.
- `_common`: the background saves that both use.
"""
