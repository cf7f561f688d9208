"""The load path. `storage/catalog/selection.py` chooses the checkpoint.

- `resume`: the entry points, into live objects on all ranks or into new objects on one.
- `loader`: takes all ranks through one checkpoint, and falls back together on damage.
- `saved`: the trees and tensors of a stored checkpoint, from its index.
- `decompressing`: restores the bytes of compressed shards, between the reader and the read plan.
- `weight_files`: the tensors within the safetensors files of an object's `save_pretrained`.
- `read_plan`: the byte ranges that fill each target tensor.
- `peers`: the ranks of a resume give each other blocks.
- `key_paths`: which paths a key with a prefix or a `*` means.
- `contents`: the values and leaves of a checkpoint by key path, from its index.
- `partial`: plans a load of some key paths.
- `checkpoint_reader`: `CheckpointReader`, with `streaming` for its reads and `tensor_slice` for
  `info` and `slice`.
"""
