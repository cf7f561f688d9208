"""Agreement between ranks, over the key-value store of torch.distributed.

- `world`: this process's rank and the group's size.
- `kv_store`: values and logs of any size under a prefix of that store, and waiting for a key.
- `polling`: how often a rank may ask that store.
- `rendezvous`: joining one collective call, heartbeats, failures and leaving.
- `stalls`: noticing that this rank is stuck, and where.
- `collective`: gather, decide and scatter within such a call.
- `nodes`: which ranks see the same local folder.
- `link`: a gloo group of two ranks, made on demand.
- `peers`: services and channels on such links, which carry bytes between ranks.
- `schedule`: `SaveSchedule`, which says at which steps to save.
- `vote`: how the ranks agree on the step of a save that one of them asks for.
"""
