"""Opens a reader of one copy. The transfers are slow to import, so they load on demand."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.io.progress import Progress

if TYPE_CHECKING:
    from ckptmgr.storage.io.reader import Reader


@contextmanager
def reading(
    replica: Replica, config: CheckpointConfig, progress: Progress | None = None
) -> Iterator["Reader"]:
    """A reader of this one copy, which uses no cache."""
    from ckptmgr.storage.io.transfer import Transfer

    with closing(Transfer(config)) as transfer:
        yield transfer.reader([replica], progress or Progress())
