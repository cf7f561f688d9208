"""Bytes between memory and a local disk, fast."""

from ckptmgr_aio.handle import AioHandle

__all__ = ["AioHandle"]
