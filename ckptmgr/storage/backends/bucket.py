"""What S3, GCS and Azure share: keys in a bucket, listed in pages, over HTTP."""

import asyncio
import logging
import re
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import aiohttp

from ckptmgr.config import MIB, CheckpointConfig
from ckptmgr.errors import ConfigError, StorageError
from ckptmgr.storage.backends.base import PART_SIZE, Entry, by_name
from ckptmgr.storage.backends.connection import C
from ckptmgr.storage.backends.loop import Watch, get_loop
from ckptmgr.storage.backends.os_errors import restart_if_dropped
from ckptmgr.storage.backends.paths import Options, Parts, exactly, flat
from ckptmgr.storage.backends.remote import RemoteBackend, check_url
from ckptmgr.storage.backends.retry import MAY_PASS, Failure, FailureKind
from ckptmgr_aio.cancel import CancelScope

logger = logging.getLogger(__name__)

T = TypeVar("T")

LARGEST_REQUEST = 256 * MIB
_MOST_PARTS = 10_000
# A body passes through the transport in pieces of up to 1 MiB, of which it holds a few at a time.
_IN_TRANSIT = 4 * MIB
_CONTENT_RANGE = re.compile(r"(?:bytes[ =])?(\d+)-(\d+)/(\d+|\*)")


@dataclass(frozen=True)
class Page:
    """A part of a listing. Names are whole keys, and a folder's ends with a slash."""

    entries: list[Entry]
    next_token: str | None


@dataclass
class Wanted:
    """A range of a file. With `into`, its bytes go there and not into the result of the call."""

    start: int
    stop: int
    into: memoryview | None = None
    #: The bytes that have gone `into` it.
    count: int = 0


class BucketBackend(RemoteBackend[C]):
    """fsspec's driver supplies credentials, endpoint and session; each call is one literal request.

    Its file methods are not used: they expand patterns in paths, cache listings, retry on
    their own, and give one error for a missing bucket and an empty prefix.
    """

    #: Characters that fsspec's driver, and so other tools, would not take literally in a URL.
    _mangled_in_url = "?#"
    #: The most keys that one request deletes. 0 once the server has refused a batch.
    _batch_size: int

    def __init__(self, url: str, storage_options: Options, config: CheckpointConfig) -> None:
        super().__init__(url, storage_options, config)
        scheme, _, rest = url.partition("://")
        check_url(url, rest, self._mangled_in_url + self._mangled)
        self._bucket, self._root = self._split(rest.rstrip("/"))
        if not self._bucket or (":" in self._bucket and "@" in rest):
            raise ConfigError(
                f"The URL must have the form {scheme}://bucket/folder, with any credentials in "
                "storage_options"
            )
        self.url = f"{scheme}://{rest.rstrip('/')}"
        get_loop()  # Now, since Python 3.12 may start no thread once it is exiting.

    def _split(self, location: str) -> tuple[str, str]:
        bucket, _, root = location.partition("/")
        return bucket, root

    @abstractmethod
    def _page(self, folder: str, prefix: str, recursive: bool, token: str | None) -> Page: ...

    @abstractmethod
    def _get(self, path: str, wanted: Wanted) -> bytes: ...

    @abstractmethod
    def _put(self, path: str, view: memoryview, *, only_if_absent: bool) -> None: ...

    @abstractmethod
    def _put_parts(self, path: str, size: int, parts: Iterator[memoryview]) -> None: ...

    @abstractmethod
    def _delete(self, path: str) -> None: ...

    @abstractmethod
    def _delete_batch(self, client: C, timeout: float, keys: Sequence[str]) -> set[str]:
        """One try. Returns the keys of which the answer says that they are gone."""

    def list(self, folder: str, *, recursive: bool = False) -> tuple[Entry, ...]:
        key = self._key(folder)
        prefix = f"{key}/" if key else ""
        entries = set()
        for entry in self._keys(folder, prefix, recursive):
            name = entry.name.removeprefix(prefix)
            # A key that ends in a slash is the mark that some tools leave for a folder.
            is_folder = name.endswith("/")
            if name.strip("/") and not (is_folder and recursive):
                entries.add(Entry(name[:-1], True) if is_folder else replace(entry, name=name))
        return by_name(entries)

    def _keys(self, folder: str, prefix: str, recursive: bool) -> Iterable[Entry]:
        token = None
        while True:
            page = self._page(folder, prefix, recursive, token)
            yield from page.entries
            if not (token := page.next_token):
                return

    def read(self, path: str, start: int, stop: int) -> bytes:
        if stop <= start:  # HTTP has no empty range, and an absent file must still raise.
            return self._get(path, Wanted(0, 1))[:0]
        return self._get(path, Wanted(start, stop))

    def read_into(self, path: str, start: int, view: memoryview) -> int:
        if not view:
            return super().read_into(path, start, view)
        wanted = Wanted(start, start + len(view), view)
        try:
            self._get(path, wanted)
        finally:
            wanted.into = None  # A driver's reference cycles may keep `wanted` alive.
        return wanted.count

    def write(self, path: str, data: bytes | memoryview, *, parents: bool = True) -> None:
        view = flat(data)
        if len(view) > LARGEST_REQUEST:
            restart_if_dropped(lambda: self.write_parts(path, len(view), [view]))
        else:
            self._put(path, view, only_if_absent=False)

    def write_parts(self, path: str, size: int, parts: Parts, *, parents: bool = True) -> None:
        part_size = max(PART_SIZE, -(-size // (_MOST_PARTS * MIB)) * MIB)
        even = _even_parts(exactly(size, parts, self.url_of(path)), size, part_size)
        if size <= part_size:
            self._put(path, next(even), only_if_absent=False)
        else:
            self._put_parts(path, size, even)

    def create(self, path: str, data: bytes) -> None:
        self._put(path, flat(data), only_if_absent=True)

    def remove(self, path: str) -> None:
        with suppress(FileNotFoundError):
            self._delete(path)

    def remove_batch(self, paths: Sequence[str]) -> Sequence[str]:
        """One try for each batch: `remove` has the retries, and the errors that name a file."""
        size, keys, gone = self._batch_size, [*map(self._key, paths)], set[str]()
        if not size or len(paths) < 2:
            return paths
        try:
            for start in range(0, len(keys), size):
                send = partial(self._delete_batch, keys=keys[start : start + size])
                gone |= self._attempt(send, self._config.request_timeout)
        except Failure as failure:
            logger.debug("Deleting a batch in %s failed: %s", self.url, failure.cause)
            if failure.kind not in MAY_PASS:
                self._batch_size = 0
        return [path for path, key in zip(paths, keys, strict=True) if key not in gone]

    def memory_to_read(self, nbytes: int) -> int:
        return nbytes + min(nbytes, _IN_TRANSIT)

    def memory_to_write(self, nbytes: int) -> int:
        last_part = PART_SIZE if nbytes > LARGEST_REQUEST else 0
        return min(2 * nbytes, _IN_TRANSIT) + last_part

    def _call(
        self, verb: str, path: str, work: Callable[[C, Watch], Awaitable[T]], *expected: FailureKind
    ) -> T:
        """Run `work(client, watch)` on the event loop, with retries."""

        def send(client: C, timeout: float) -> T:
            watch = Watch(timeout)
            return watch.run(lambda: work(client, watch))

        return self._request(verb, path, send, *expected)

    def _explain(self, error: Exception) -> Failure:
        failure = super()._explain(error)
        if isinstance(error, aiohttp.ClientConnectorCertificateError | aiohttp.InvalidURL):
            return Failure(FailureKind.FATAL, failure.cause)
        if isinstance(error, asyncio.TimeoutError):
            return Failure(FailureKind.STALLED, failure.cause)
        if isinstance(error, aiohttp.ClientError | aiohttp.http.HttpProcessingError):
            return Failure(FailureKind.TRANSIENT, failure.cause)
        if failure.kind in (FailureKind.ABSENT, FailureKind.EXISTS):
            # Only the store's answer says that. This is about a local file, such as a token's.
            return Failure(FailureKind.FATAL, failure.cause)
        return failure

    @contextmanager
    def _undone_on_failure(self, path: str, undo: Callable[[], object]) -> Iterator[None]:
        try:
            yield
        except BaseException as cause:
            interrupted = not isinstance(cause, Exception)
            try:
                CancelScope(lambda: interrupted).run(undo)
            except FileNotFoundError:
                pass
            except StorageError as error:
                if error.errno != FailureKind.NO_BUCKET.errno:
                    logger.warning("An upload to %s may be left over. %s", self.url_of(path), error)
            raise


def range_header(wanted: Wanted) -> str:
    return f"bytes={wanted.start}-{min(wanted.stop, 1 << 62) - 1}"


async def read_response(
    response: aiohttp.ClientResponse, watch: Watch, wanted: Wanted | None
) -> bytes:
    """The `wanted` bytes of a file, or the whole body of an error or of any other response."""
    chunks, status = response.content.iter_any(), response.status
    if wanted is None or status >= 300:
        content = await watch.gather(chunks, None)
        return b"" if status == 416 else content  # The range starts past the end of the file.
    length = None if "Content-Encoding" in response.headers else response.content_length
    sent = response.headers.get("Content-Range")
    return await read_range(watch, chunks, status, length, sent, wanted)


async def read_range(
    watch: Watch,
    chunks: AsyncIterator[bytes],
    status: int,
    length: int | None,
    content_range: str | None,
    wanted: Wanted,
) -> bytes:
    """The wanted bytes of an answer, which starts where its Content-Range says, even with a 200.

    A 200 without that header is the whole file.
    """
    first = 0 if status == 200 else wanted.start
    if sent := _CONTENT_RANGE.fullmatch((content_range or "").strip()):
        first = int(sent[1])
        # Other bytes, or too few, would be taken for damage.
        end = wanted.stop if sent[3] == "*" else min(wanted.stop, int(sent[3]))
        if first > wanted.start or (sent[3] != "*" and int(sent[2]) + 1 < end):
            raise Failure(
                FailureKind.TRANSIENT, f"{content_range!r} came for {range_header(wanted)!r}"
            )
    skip = wanted.start - first
    most = wanted.stop - wanted.start
    size = None if length is None else max(0, min(length - skip, most))
    if wanted.into is None:
        return (await watch.gather(chunks, size, skip))[:most]
    wanted.count = 0

    def place(part: memoryview) -> None:
        if (into := wanted.into) is not None:  # Else the caller has given up, and has it back.
            part = part[: most - wanted.count]
            into[wanted.count : wanted.count + len(part)] = part
            wanted.count += len(part)

    await watch.receive(chunks, size, skip, place)
    return b""


def _even_parts(parts: Iterator[memoryview], size: int, part_size: int) -> Iterator[memoryview]:
    """Parts of `part_size` bytes but the last, which comes only after `parts` ended cleanly."""
    buffer = memoryview(b"")
    held = sent = 0
    for part in parts:
        while part:
            is_last = size - sent <= part_size
            if not held and len(part) >= part_size and not is_last:
                yield part[:part_size]
                part, sent = part[part_size:], sent + part_size
                continue
            buffer = buffer or memoryview(bytearray(min(size - sent, part_size)))
            taken = min(len(part), part_size - held)
            buffer[held : held + taken] = part[:taken]
            part, held = part[taken:], held + taken
            if held == part_size and not is_last:
                yield buffer
                held, sent = 0, sent + part_size
    yield buffer[:held]
