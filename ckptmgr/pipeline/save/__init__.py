"""The save path, in the order in which a save goes through it.

- `saver.py`: runs the steps below, one save at a time.
- `labels.py`: checks the step, the metrics and the metadata.
- `agreement.py`, `fingerprint.py`: check that the ranks hold the same where they should.
- `unsynced.py`: saves for each rank what DDP ignores, where the ranks differ in it.
- `layout.py`, `plan.py`, `packing.py`: which rank writes which slice, and into which shard.
- `compressing.py`: hands the codec to the writer, with each shard that is to be compressed.
- `source.py`: a shard's bytes, taken from the live tensors.
- `nan_sample.py`: looks for NaN in the parameters among those bytes.
- `commit.py`: begin, write and publish, on all ranks.
- `indexing.py`: the index and the manifest.
- `rollback.py`: a commit whose files are those of an older checkpoint.

Only an async save uses these:

- `snapshot.py`, `staging.py`: the copy of the tensors, and the staging buffer that holds it.
- `overlap.py`: holds back the optimizer's step until that copy is complete.
- `background.py`: the thread and the future.
- `decoupled.py`, `worker.py`: the trainer's side of the writer process, and the process itself.
- `reachability.py`: whether that process could open the store.
"""
