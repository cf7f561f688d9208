"""What each kind of store can do, behind one narrow interface."""

from ckptmgr.storage.backends.base import Backend, Entry
from ckptmgr.storage.backends.registry import get_backend, open_backend, register_backend

__all__ = ["Backend", "Entry", "get_backend", "open_backend", "register_backend"]
