"""Node-local runs: each node keeps a part of every checkpoint on its own disk.

- `run`: `NodeLocalRun`, the `ReplicatedRun` whose primary is the parts of all nodes.
- `parts`: what one node holds, and how the parts of all nodes join.
- `catalog`: `JobCatalog`, which shows the joined parts as one location.
- `job`: `JobRun`, whose pins and removals rank 0 decides and every node carries out.
- `commit`: `PartCommitter`, the commit in which every node publishes a part.
- `peer_copies`: copies a rank's files to other nodes, within that commit.
- `shares`: a copy to a mirror, in which every node uploads its share.
- `uploads`: the thread with which a node hears of such a copy.
- `rollback`: a rollback whose files come from all nodes.
"""
