"""Reads values of a checkpoint as new objects: one at once, or many with read-ahead."""

import threading
from collections import deque
from collections.abc import Generator, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from ckptmgr.config import MIB
from ckptmgr.pipeline.load.contents import SavedValue, grouped
from ckptmgr.pipeline.load.read_plan import ReadPlan
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.state.load.decode import Decoder
from ckptmgr.state.load.new_values import Load
from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.pool import Pool, abandon

# How many batches share the window. With several in flight, the store is never idle between two.
_BATCHES = 4


class Batch:
    """Values that are read together. Only `read` may run on another thread than the caller's."""

    def __init__(
        self, saved: SavedCheckpoint, values: dict[str, SavedValue], allow_pickle: bool
    ) -> None:
        self._saved, self._values = saved, values
        self._files: dict[str, bytes] = {}
        self._load = Load(saved, allow_pickle, self._decode)
        self._plan = ReadPlan(saved, self._load.targets)

    def _decode(self, decoder: Decoder) -> dict[str, Any]:
        planned = {}
        for key, value in self._values.items():
            decoder.tensors.rank = value.rank
            planned[key] = decoder.value(value.node, key)
        return planned

    def read(self) -> None:
        self._plan.run()
        for key, value in self._values.items():
            if value.file is not None:
                self._files[key] = self._saved.reader.read_bytes(value.file)

    def result(self) -> dict[str, Any]:
        """The values by their keys, once they are read."""
        return self._load.apply({}) | self._files


class _Ahead(NamedTuple):
    batch: Batch
    nbytes: int
    read: Future[None]


def stream(
    saved: SavedCheckpoint, values: dict[str, SavedValue], allow_pickle: bool, budget: int
) -> Generator[tuple[str, Any], None, None]:
    """Each key with its value, in order. Closing the generator ends its reads and its threads.

    What it holds fits in a window of a quarter of `budget`, which leaves the rest to the buffers of
    the reads. A larger value is read alone.
    """
    window = min(budget // 4, 256 * MIB)
    pool, stopped = Pool(_BATCHES, "ckptmgr-read-ahead"), threading.Event()
    ahead: deque[_Ahead] = deque()

    def take() -> Iterator[tuple[str, Any]]:
        ahead[0].read.result()
        result = ahead.popleft().batch.result()
        for key in list(result):
            yield key, result.pop(key)

    saved.reader.series_bytes = sum(value.nbytes for value in values.values())
    try:
        for group in grouped(values, window // _BATCHES):
            nbytes = sum(value.nbytes for value in group.values())
            while ahead and sum(each.nbytes for each in ahead) + nbytes > window:
                yield from take()
            batch = Batch(saved, group, allow_pickle)
            scope = CancelScope(stopped.is_set)
            ahead.append(_Ahead(batch, nbytes, pool.submit(scope.run, batch.read)))
        while ahead:
            yield from take()
    finally:
        stopped.set()
        saved.reader.series_bytes = 0
        abandon([each.read for each in ahead])
        pool.close()
