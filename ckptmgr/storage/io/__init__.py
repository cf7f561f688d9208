"""Verified transfers of files into stores and out of them.

- `transfer`: the entry point, `Transfer`, with `write` and `reader`.
- `contents`: a reader of one copy, for callers that have no `Transfer`.

Writing:

- `sources`: the files of a save before they are stored, and their checksums.
- `compressing`: makes the stored bytes of a shard that is to be compressed.
- `reuse`: finds the files that the previous checkpoint already holds, and those due a check.
- `writer`: what all destinations share, and the local disk.
- `uploader`: a remote store, and the cache beside it.

Reading:

- `reader`: one checkpoint's index, files and sizes. It orders the block sources.
- `block_sources`: a local disk, the cache and a remote store, behind `BlockSource`.
- `fetcher`: tries the sources in order, and tells damage from an outage or a removal.
- `requests`: cuts a read into requests, and verifies every block.

Both:

- `resources`: the threads and buffers that are kept between operations.
- `budget`: the limit on working memory.
- `scaling`: the size of shards and the requests in flight, for a job's number of ranks.
- `progress`: byte counts, timings and the progress bar.
"""
