"""Peer reads: the ranks of a resume give each other blocks, so that the store is read once.

- `policy`: `PeerReads`, which finds the nodes and decides whether to share.
- `session`: one rank's part in the shared reads of one checkpoint.
- `holdings`: which node has which bytes on its disk, and `PeerSource`, which asks for them.
- `routes`: who reads a range that several ranks want, and who passes it to whom.
- `relay`: keeps such a range in memory until the next ranks have taken it.
"""
