"""The records of the stored format, and the pure rules that check them. See docs/format.md.

- `manifest`: manifest.json, and the format's version.
- `history`: the ancestry and the generation that a manifest records.
- `late_metrics`: the records of the metrics that were added after the commit.
- `features`: the table of names that a manifest of format 2 can require.
- `index`: index.json, which says where each tensor's bytes are.
- `tree`: the grammar of the typed trees in an index.
- `engines`: where the tree of a DeepSpeed engine has its weights.
- `files`: a file's size and block checksums.
- `frames`: the layout of a compressed shard.
- `shard`: the names and safetensors headers of shard files.
- `safetensors_header`: reads and checks the header of another tool's safetensors file.
- `boxes`: the geometry of a tensor's parts.
- `dtypes`: the element types.
- `checkpoint`: `Checkpoint` and `Stats`, which callers get back.
- `report`: `ResumeReport`, which says what a resume did not match.
- `event`: `CheckpointEvent`, which `on_event` gets.
"""
