"""The files that a manifest leads to. The transfers are slow to import, so they load on demand."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import TYPE_CHECKING

from ckptmgr.config import CheckpointConfig
from ckptmgr.storage.meter import Meter
from ckptmgr.storage.stored import Stored

if TYPE_CHECKING:
    from ckptmgr.storage.reader import Reader


@contextmanager
def reading(
    stored: Stored, config: CheckpointConfig, meter: Meter | None = None
) -> Iterator["Reader"]:
    """A reader of this one copy, with no cache before it."""
    from ckptmgr.storage.transfer import Transfer

    with closing(Transfer(config)) as transfer:
        yield transfer.reader([stored], meter or Meter())
