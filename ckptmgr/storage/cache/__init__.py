"""The local cache of remote checkpoints."""
