"""The local cache of remote checkpoints.

cache.py    one trainer's cache of a run: its location, size limit and eviction
entry.py    the cached files of one checkpoint, as a save or a load reads and writes them
folders.py  the layout on disk: names, ownership, scanning and removal
"""
