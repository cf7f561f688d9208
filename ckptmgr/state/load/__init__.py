"""Typed trees and tensors into live objects, or into new ones.

- `restore`: the entry point of `resume` and `restore`, which fill the caller's objects.
- `new_values`: the entry point of `load`, which builds new values.
- `routing`: which saved keys go to this rank.
- `text_keys`: the integer keys that DCP turned into text, in an imported checkpoint.
- `plan`: the walk over a tree and the live objects together.
- `decode`: the walk over a tree alone, which `plan` extends.
- `targets`: the memory that each saved tensor is read into.
- `deferred`: values that can be built only after their bytes are read.
- `unloaded`: the tensors of wrappers and plain state dicts that the checkpoint lacks.
- `strict`: the report of missing and extra keys, and what `strict` makes of it.
"""
