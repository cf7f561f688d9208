"""`CheckpointReader`: a checkpoint as a lazy mapping. It imports torch only to read a value."""

from __future__ import annotations

from collections.abc import Callable, Generator, ItemsView, Iterator, Mapping, ValuesView
from contextlib import ExitStack, closing
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from ckptmgr.errors import (
    CheckpointNotFoundError,
    ConfigError,
    CorruptCheckpointError,
    UnsupportedTypeError,
)
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load.contents import Contents, SavedValue
from ckptmgr.pipeline.load.saved import SavedCheckpoint
from ckptmgr.storage.catalog.selection import Selection
from ckptmgr.storage.io.progress import Progress

if TYPE_CHECKING:
    from ckptmgr.pipeline.load.tensor_slice import TensorSlice, ValueInfo


class CheckpointReader(Mapping[str, Any]):
    """A read-only mapping from key paths to tensors and plain values, as `load` gives them.

    `CheckpointManager.open` and `open_checkpoint` make one. It reads and verifies only what is
    asked for, and keeps no value. It stays with one checkpoint: a read raises if that is damaged or
    has been removed. It acts alone, also within a process group, and serves one thread at a time.
    """

    def __init__(self, selection: Selection, context: Context) -> None:
        self._context = context
        self._progress = Progress(context.shows_bars)
        self._checkpoint, saved = _open(selection, context, self._progress)
        self._contents = Contents(saved)
        self._by_object: dict[str, dict[str, SavedValue]] = {}
        self._streams: WeakSet[Generator[Any, None, None]] = WeakSet()
        self._cleanup: ExitStack | None = ExitStack()

    @property
    def checkpoint(self) -> Checkpoint:
        """The record of the checkpoint."""
        return self._checkpoint

    def info(self, key: str) -> ValueInfo:
        """The `dtype`, `shape`, `kind` and `nbytes` of a value, from the index alone."""
        from ckptmgr.pipeline.load.tensor_slice import info_of

        return info_of(self._saved(), self._find(key))

    def slice(self, key: str) -> TensorSlice:
        """A dense tensor that is read in part when it is indexed, as in `slice(key)[:10]`."""
        from ckptmgr.pipeline.load.tensor_slice import TensorSlice

        value = self._find(key)
        tensor = value.leaves[0].tensor
        if tensor is None or tree.tag_of(tree.unwrapped(value.node)) != "tensor":
            raise UnsupportedTypeError(
                f"{key!r} in {self._checkpoint.path} is not a dense tensor. Read all of it instead"
            )
        return TensorSlice(self._saved, tensor)

    def items(self) -> ItemsView[str, Any]:
        """The keys with their values. A loop over them reads ahead, within `memory_budget`."""
        return _Items(self, self._stream)

    def values(self) -> ValuesView[Any]:
        """The values, which a loop reads as it does `items`."""
        return _Values(self, self._stream)

    def close(self) -> None:
        """End the reads ahead, and release what the reader holds. A later read raises."""
        cleanup, self._cleanup = self._cleanup, None
        with cleanup or ExitStack():
            for stream in list(self._streams):
                stream.close()

    def __getitem__(self, key: str) -> Any:
        from ckptmgr.pipeline.load.streaming import Batch

        batch = Batch(self._saved(), {key: self._find(key)}, self._context.allow_pickle)
        batch.read()
        return batch.result()[key]

    def __contains__(self, key: object) -> bool:
        return self._look_up(key) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self._all())

    def __len__(self) -> int:
        return len(self._all())

    def __enter__(self) -> CheckpointReader:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"CheckpointReader({self._checkpoint.path!r})"

    # A mapping's own comparison would read both checkpoints into memory.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def _saved(self) -> SavedCheckpoint:
        if self._cleanup is None:
            raise ConfigError(f"The reader of {self._checkpoint.path} is closed. Open it again")
        return self._contents.saved

    def _keys_of(self, name: str) -> dict[str, SavedValue]:
        if name not in self._by_object:
            self._saved()
            # An object named "a/b" has keys that one named "a" may spell too.
            outer = [self._keys_of(n) for n in self._contents.objects if name.startswith(f"{n}/")]
            keys: dict[str, SavedValue] = {}
            for value in self._contents.values_of(name):
                key = "/".join(value.path)
                while any(key in taken for taken in (keys, *outer)):
                    key += "'"
                keys[key] = value
            self._by_object[name] = keys
        return self._by_object[name]

    def _all(self) -> dict[str, SavedValue]:
        return {k: v for name in self._contents.objects for k, v in self._keys_of(name).items()}

    def _look_up(self, key: object) -> SavedValue | None:
        if not isinstance(key, str):
            return None
        for name in self._contents.objects:
            if key.startswith(name) and key in self._keys_of(name):
                return self._keys_of(name)[key]
        return None

    def _find(self, key: str) -> SavedValue:
        if (value := self._look_up(key)) is None:
            raise KeyError(
                f"{self._checkpoint.path} has no value at {key!r}. The reader's keys lead to "
                "single values; load(keys=...) takes objects, prefixes and `*`"
            )
        return value

    def _stream(self) -> Iterator[tuple[str, Any]]:
        from ckptmgr.pipeline.load.streaming import stream

        saved, values, context = self._saved(), self._all(), self._context
        items = stream(saved, values, context.allow_pickle, context.config.memory_budget)
        self._streams.add(items)
        total = sum(value.nbytes for value in values.values())
        with self._progress.bar("Loading", total), closing(items):
            yield from items
        self._saved()  # A loop that `close` cut short must not pass for a whole one.


class _Items(ItemsView[str, Any]):
    def __init__(self, reader: CheckpointReader, stream: Callable[[], Iterator[Any]]) -> None:
        super().__init__(reader)
        self._stream = stream

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return self._stream()


class _Values(ValuesView[Any]):
    def __init__(self, reader: CheckpointReader, stream: Callable[[], Iterator[Any]]) -> None:
        super().__init__(reader)
        self._stream = stream

    def __iter__(self) -> Iterator[Any]:
        return (value for _, value in self._stream())


def open_exactly(selection: Selection, context: Context) -> CheckpointReader:
    """A reader of the first candidate. Its damage raises: this never falls back."""
    selection.choose()
    return CheckpointReader(selection, context)


def contents_of(reader: CheckpointReader) -> Contents:
    """The stored leaves behind a reader, for the commands that list, compare and convert them."""
    return reader._contents


def on_close(reader: CheckpointReader, release: Callable[[], None]) -> None:
    """Make the reader the owner of something that it reads through."""
    if reader._cleanup is not None:
        reader._cleanup.callback(release)


def _open(
    selection: Selection, context: Context, progress: Progress
) -> tuple[Checkpoint, SavedCheckpoint]:
    """The first candidate whose manifest and index are intact."""
    for checkpoint, replicas in selection.readable():
        try:
            return checkpoint, SavedCheckpoint(context.transfer.reader(replicas, progress))
        except (CorruptCheckpointError, CheckpointNotFoundError) as error:
            selection.reject(checkpoint.number, error)
    raise selection.empty_error()
