"""Checkpoints in a store: backends, the commit, the catalog, verified reads, cache and mirrors."""
