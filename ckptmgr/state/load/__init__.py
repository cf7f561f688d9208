"""Typed trees and tensors into live objects, or into new ones.

- `restore`: the entry point of `resume` and `restore`, which fill the caller's objects.
- `new_values`: the entry point of `load`, which builds new values.
- `renaming`: the `rename` of a restore, applied to the saved trees. It uses the next three.
- `rename_rules`: what `rename` says about one key path.
- `flat_tree`: trees as lists of items, and back.
- `live_paths`: the live keys that a renamed key path stands for.
- `resizing`: the `on_shape` of a restore.
- `routing`: which saved keys go to this rank.
- `text_keys`: the integer keys that DCP turned into text, in an imported checkpoint.
- `plan`: the walk over a tree and the live objects together.
- `decode`: the walk over a tree alone, which `plan` extends.
- `targets`: the memory that each saved tensor is read into.
- `deferred`: values that can be built only after their bytes are read.
- `gaps`: the tensors of wrappers and plain state dicts that the checkpoint lacks.
- `unloaded`: which of those are parameters, and whether a wrapper loaded them after all.
- `stale_copies`: weights that changed behind the back of a DeepSpeed engine.
- `bases`: compares the base of a `Trainable` with its saved fingerprint, over all ranks.
- `strict`: the report of missing and extra keys, and what `strict` makes of it.
"""
