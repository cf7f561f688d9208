"""The save path and the load path, which join state, ranks and storage within a memory budget.

- `save/`: from live objects to a committed checkpoint.
- `load/`: from a checkpoint to live objects or plain values.
- `nodes/`: node-local runs, which extend both paths.
- `context.py`: the settings, the cache and the transfer threads that both paths share.
- `events.py`: hands a manager's events to `on_event`, on a thread of their own.
- `closer.py`: finishes the copies of a manager that is dropped, or still open at exit.
- `codec.py`: compresses the frames of a shard, and restores them.
- `memory.py`: copies between tensors and row-major bytes.
"""
