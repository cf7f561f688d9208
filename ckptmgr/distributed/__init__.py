"""Agreement between ranks, over the key-value store of torch.distributed.

- `world`: this process's rank and the group's size.
- `kv_store`: values of any size under a prefix of that store.
- `rendezvous`: joining one collective call, heartbeats, failures and leaving.
- `collective`: gather, decide and scatter within such a call.
- `schedule`: `SaveSchedule`, which says at which steps to save.
- `vote`: how the ranks agree on the step of a save that one of them asks for.
"""
