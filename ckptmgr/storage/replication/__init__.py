"""A run in several locations: the primary, where saves commit, and its mirrors.

- `replicated_run`: `ReplicatedRun`, the manager's interface to storage.
- `lineage`: the history that a manager's saves continue.
- `mirror`: the background thread that keeps one mirror up to date.
- `primary`: prunes the primary, but not what a mirror still needs.
- `merging`: sets late metrics in every location, and merges them between two.
- `copy`: verified copies between stores, for the mirrors and for `copy_checkpoints`.
"""
