"""What a run holds, as its store reports it. Nothing here writes.

- `names`: the file and folder names within a run, and what one listing says.
- `relisting`: lists a long run on a local disk again, at little cost.
- `replica`: one stored copy of a checkpoint, with its verified manifest.
- `late_metrics`: reads the metrics that were added to a replica after its commit.
- `catalog`: the status of each number in one location.
- `fan_out`: queries the catalogs of the primary and the mirrors in parallel.
- `ranking`: decides between locations whose histories have diverged.
- `search`: finds a checkpoint by its step or by a metric.
- `selection`: chooses the checkpoint to read, and falls back from damage.
- `following`: waits for new checkpoints.
- `damage`: the record of the damage that reads have found.
"""
