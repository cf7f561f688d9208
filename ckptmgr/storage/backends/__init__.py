"""Backends: each kind of store behind one small interface.

A *backend* is our class for a store. A *driver* is the fsspec library that it takes credentials,
endpoints and connections from, such as s3fs.

- `base`: the `Backend` interface. `registry`: backends by name. `schemes`: backends by URL scheme.
- `disk`, `mount`, `memory`, `s3`, `gcs`, `azure`, `sftp`, `generic`: one backend each.
- `ftp`, `webdav`: the generic backend, with corrections for those two drivers.
- `posix`, `s3_client`, `gcs_client`, `azure_client`, `sftp_steps`: single calls and requests.
- `remote`: the base class of remote backends, built on `connection` (a shared client), `retry`
  (the retry policy) and `redact` (errors without secrets).
- `bucket`: the base class of S3, GCS and Azure, built on `loop` (the event loop, stall detection).
- `mangled`: spots a URL that has become a local path. `probes`: what `ckptmgr check` tries.
- `paths`, `os_errors`, `temporary`: helpers for paths and URLs, local errors and temporary folders.
"""

from ckptmgr.storage.backends.base import Backend, Entry
from ckptmgr.storage.backends.registry import get_backend, open_backend, register_backend

__all__ = ["Backend", "Entry", "get_backend", "open_backend", "register_backend"]
