"""Writes an export. It appears only once it is whole, and replaces nothing without `overwrite`."""

import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.convert.arguments import has_file
from ckptmgr.errors import StorageError
from ckptmgr.storage.backends import Backend, posix
from ckptmgr.storage.backends.os_errors import as_storage_error, restart_if_dropped
from ckptmgr.storage.backends.paths import join, scratch_name
from ckptmgr.storage.io.resources import whole_blocks
from ckptmgr_aio import AioHandle, FastFileWriter, FastFileWriterConfig, PyFileWriter
from ckptmgr_aio.writers import Writer

WEIGHTS_INDEX = "model.safetensors.index.json"
_WEIGHTS = re.compile(r"model((-[0-9a-f]{8})?-\d{5,}-of-\d{5,})?\.safetensors")


class Stream(NamedTuple):
    """A file of known size. `parts()` starts it anew, and each part is valid until the next."""

    size: int
    parts: Callable[[], Iterable[memoryview]]


class Output:
    """The file or folder `name` within a backend."""

    def __init__(self, backend: Backend, name: str, config: CheckpointConfig, overwrite: bool):
        backend.check_writable()
        self.url = backend.url_of(name)
        self._backend = backend
        self._name = name
        self._config = config
        self._overwrite = overwrite

    def check_file(self) -> None:
        """Raise unless a file may go here."""
        if self._is_file():
            if not self._overwrite:
                raise self._taken()
        elif self._backend.list(self._name) or self._is_local(os.path.isdir):
            raise StorageError(f"{self.url} is a folder. Choose another name")

    def check_folder(self) -> set[str]:
        """Raise unless a folder may go here. Returns the names that it holds already."""
        if self._name and self._is_file():
            raise StorageError(f"{self.url} is a file, and no folder. Choose another name")
        names = {entry.name for entry in self._backend.list(self._name)}
        if names and not self._overwrite:
            raise StorageError(
                f"{self.url} is not empty. Choose another name, or pass overwrite=True to replace "
                "the safetensors weights in it and keep its other files"
            )
        return names

    def stream_file(self, stream: Stream) -> None:
        """Store one file, with no local copy on the way to a remote store."""
        self._put(self._name, stream, self._overwrite)

    def write_file(self, write: Callable[[Writer], None]) -> None:
        """Store one file whose size is unknown until it is written."""
        if self._backend.local_path is not None:
            with self._placing(self._backend.local_path / self._name, self._overwrite) as writer:
                write(writer)
            return
        with self._backend.temporary_folder() as folder:
            path = folder / "export"
            with self._writer(path, str(path)) as writer:
                write(writer)
            part = whole_blocks(min(self._config.memory_budget // 4, 32 * MIB))

            def parts() -> Iterator[memoryview]:
                with open(path, "rb") as file:
                    while data := file.read(part):
                        yield memoryview(data)

            self.stream_file(Stream(path.stat().st_size, parts))

    def write_folder(
        self,
        shards: Sequence[Stream],
        index: Callable[[list[str]], bytes],
        files: Mapping[str, Stream] | None = None,
    ) -> None:
        """Store shards, other `files` in their order, and last the index of the shards' names.

        With no shards there is no index.
        """
        old, files = self.check_folder(), files or {}
        names = _shard_names(len(shards), old)
        # A folder that is there may be a mount, a link or someone's working folder, so it stays.
        if self._backend.local_path is not None and not self._is_local(os.path.lexists):
            streams = {**dict(zip(names, shards, strict=True)), **files}
            self._stage_folder(self._backend.local_path, streams, index(names) if names else None)
            return
        with ExitStack() as undo:
            for name, shard in zip(names, shards, strict=True):
                self._put(join(self._name, name), shard, replace=False)
                undo.callback(self._remove_quietly, join(self._name, name))
            for name, stream in files.items():
                self._put(join(self._name, name), stream, self._overwrite)
                if name.partition("/")[0] not in old:
                    undo.callback(self._remove_quietly, join(self._name, name))
            # Once the index is tried it may be there, and then it needs its shards.
            undo.pop_all()
        if not names:
            return
        self._put_index(join(self._name, WEIGHTS_INDEX), index(names))
        for name in sorted(filter(_WEIGHTS.fullmatch, old), reverse=True):
            self._backend.remove(join(self._name, name))

    def _stage_folder(self, root: Path, streams: Mapping[str, Stream], index: bytes | None) -> None:
        staging = scratch_name()
        try:
            for name, stream in streams.items():
                self._put(join(staging, name), stream, replace=False)
            if index is not None:
                self._backend.write(join(staging, WEIGHTS_INDEX), index)
            self._backend.rename(staging, self._name)
        except FileExistsError:
            raise self._taken() from None
        finally:
            shutil.rmtree(root / staging, ignore_errors=True)

    def _put_index(self, path: str, data: bytes) -> None:
        if self._overwrite:
            self._backend.write(path, data)
            return
        try:
            self._backend.create(path, data)
        except FileExistsError:
            # It may be ours, from an attempt whose response was lost.
            if self._backend.read(path, 0, len(data) + 1) != data:
                raise self._taken() from None

    def _put(self, path: str, stream: Stream, replace: bool) -> None:
        if self._backend.local_path is None:
            parts = stream.parts if replace else partial(self._while_free, path, stream)
            restart_if_dropped(lambda: self._backend.write_parts(path, stream.size, parts()))
            return
        with self._placing(self._backend.local_path / path, replace) as writer:
            for part in stream.parts():
                writer.write(part)

    def _while_free(self, path: str, stream: Stream) -> Iterator[memoryview]:
        """A large upload cannot be conditional, so look again just before its last part."""
        left = stream.size
        for part in stream.parts():
            left -= len(part)
            if not left and has_file(self._backend, path):
                raise self._taken()
            yield part

    @contextmanager
    def _placing(self, path: Path, replace: bool) -> Iterator[Writer]:
        scratch = path.with_name(scratch_name())
        with as_storage_error("write", self.url):
            posix.make_folders(str(path.parent))
            try:
                with self._writer(scratch, self.url) as writer:
                    yield writer
                (os.replace if replace else posix.place_if_absent)(str(scratch), str(path))
            except FileExistsError:
                raise self._taken() from None
            finally:
                with suppress(OSError):
                    scratch.unlink()
            posix.sync_folder(str(path.parent))

    @contextmanager
    def _writer(self, path: Path, shown: str) -> Iterator[Writer]:
        config = self._config
        with as_storage_error("write", shown), ExitStack() as stack:
            if config.writer.type == "python":
                writer: Writer = PyFileWriter(path)
            else:
                handle = AioHandle(**asdict(config.aio))
                stack.callback(handle.close)
                size = min(config.writer.io_buffer_size, whole_blocks(config.memory_budget // 4))
                settings = FastFileWriterConfig(
                    handle=handle, buffer_size=size, double_buffer=config.writer.io_buffer_double
                )
                writer = FastFileWriter(path, settings)
            with writer:
                yield writer

    def _is_file(self) -> bool:
        if self._backend.local_path is None:
            return has_file(self._backend, self._name)
        return self._is_local(os.path.lexists) and not self._is_local(os.path.isdir)

    def _is_local(self, test: Callable[[Path], bool]) -> bool:
        return self._backend.local_path is not None and test(self._backend.local_path / self._name)

    def _remove_quietly(self, path: str) -> None:
        with suppress(StorageError):  # The error that led here is the one to report.
            self._backend.remove(path)

    def _taken(self) -> StorageError:
        return StorageError(
            f"{self.url} is there already. Choose another name, or pass overwrite=True"
        )


def _shard_names(count: int, taken: set[str]) -> list[str]:
    """Names that no file has yet: older weights stay whole until the index is replaced."""
    tag = ""
    while True:
        names = [f"model{tag}-{at + 1:05d}-of-{count:05d}.safetensors" for at in range(count)]
        if taken.isdisjoint(names):
            return names
        tag = f"-{os.urandom(4).hex()}"
