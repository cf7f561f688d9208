"""The commit protocol in one store. `docs/guarantees.md` has its steps and its races.

- `numbering.py`: takes a number by creating its claim.
- `claim.py`: sends the claim's heartbeat, then checks, publishes, confirms and releases.
- `removal.py`: deletes checkpoints and unfinished saves, behind a `remove` marker.
- `sweep.py`: finds what dead writers and removers left behind.
- `liveness.py`: proves that a writer on this machine is dead, before its heartbeat is stale.
- `clock.py`: the store's time, by which a heartbeat is stale.
"""
