"""Adapters for training frameworks. Provisional.

- `lightning`: `ManagedCheckpoint`, a callback in place of Lightning's `ModelCheckpoint`.
- `transformers`: `attach`, which makes a Transformers `Trainer` save to a manager.
- `_lightning_state`, `_transformers_folders`: each framework's checkpoint to objects, and back.
- `_common`: the background saves that both use.
"""
