"""The event loop of the cloud drivers, and requests on it that end when they stall."""

import asyncio

# A driver may import this on its first request, and it cannot be imported once Python is exiting.
import concurrent.futures.thread
import io
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

from ckptmgr.storage.backends.retry import Failure, FailureKind
from ckptmgr_aio.cancel import POLL_SECONDS, is_cancelled
from ckptmgr_aio.forks import ForkSafe, keep_forever

T = TypeVar("T")

_CLOSE_TIMEOUT = 2.0
_CANCEL_TIMEOUT = 10.0
_LAST_WAIT = 2.0


class _Loop(asyncio.SelectorEventLoop):
    """Ours and not fsspec's: other code cannot block it, and it works while Python exits."""

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        # Name look-ups and certificate loading come here. At exit a pool would refuse them.
        if executor is not None:
            return super().run_in_executor(executor, func, *args)
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()

        def work() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(func(*args))
                except BaseException as error:
                    future.set_exception(error)

        try:
            threading.Thread(target=work, name="ckptmgr-lookup", daemon=True).start()
        except RuntimeError:
            work()
        return asyncio.wrap_future(future, loop=self)


class _Runner(ForkSafe):
    def _reset(self) -> None:
        if self._creator.is_other:
            # A child has its parent's loop without the thread. Its sockets are the parent's too.
            keep_forever(self.loop)
        self.lock = threading.Lock()
        self.loop: _Loop | None = None
        self.thread: threading.Thread | None = None


_runner = _Runner()


def get_loop() -> asyncio.AbstractEventLoop:
    if _runner.loop is None:
        with _runner.lock:
            if _runner.loop is None:
                loop = _Loop()
                _runner.thread = threading.Thread(
                    target=loop.run_forever, name="ckptmgr-network", daemon=True
                )
                _runner.thread.start()
                _runner.loop = loop
    return _runner.loop


class Watch:
    """One try of a request. It is cancelled when no byte has moved for `timeout` seconds."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._moved = time.monotonic()

    def tick(self) -> None:
        self._moved = time.monotonic()

    def run(self, work: Callable[[], Awaitable[T]]) -> T:
        """Wait for `work` on the loop. It has ended when this returns or raises, on Ctrl-C too."""
        loop, ended = get_loop(), threading.Event()
        tasks: list[asyncio.Task[T]] = []

        async def guarded() -> T:
            self.tick()
            return await work()

        def end(task: "asyncio.Task[T]") -> None:
            if not task.cancelled():
                task.exception()  # Else asyncio would log it, secrets and all, if nobody waits.
            ended.set()

        def start() -> None:
            tasks.append(loop.create_task(guarded()))
            tasks[0].add_done_callback(end)

        try:
            loop.call_soon_threadsafe(start)
            while not ended.wait(min(self._timeout / 4, POLL_SECONDS)):
                still = time.monotonic() - self._moved
                if still > self._timeout or (still > _LAST_WAIT and is_cancelled()):
                    raise Failure(FailureKind.STALLED, f"nothing moved for {still:.1f} s")
        finally:
            if not ended.is_set():
                loop.call_soon_threadsafe(lambda: tasks[0].cancel() if tasks else ended.set())
                ended.wait(_CANCEL_TIMEOUT)
        if tasks[0].cancelled():
            raise Failure(FailureKind.TRANSIENT, "the driver cancelled the request")
        return tasks.pop().result()

    async def gather(self, chunks: AsyncIterator[bytes], size: int | None, skip: int = 0) -> bytes:
        """The `size` bytes after `skip`, copied once; with no size, all. A short body raises."""
        # A BytesIO writes into the bytes that it alone holds, and hands them over uncopied.
        result = io.BytesIO(bytes(size or 0))
        await self.receive(chunks, size, skip, result.write)
        return result.getvalue()

    async def receive(
        self,
        chunks: AsyncIterator[bytes],
        size: int | None,
        skip: int,
        use: Callable[[memoryview], object],
    ) -> None:
        """Pass the bytes that `gather` would give to `use`, as they come."""
        count = 0
        async for chunk in chunks:
            self.tick()
            view = memoryview(chunk)[skip:][: None if size is None else size - count]
            skip, count = max(0, skip - len(chunk)), count + len(view)
            use(view)
        if size is not None and count < size:
            raise Failure(FailureKind.TRANSIENT, f"the body ended after {count} of {size} bytes")


class Body(io.BytesIO):
    """A request's body, read from the caller's memory piece by piece, each a sign of progress.

    It passes for a BytesIO because aiohttp reads any other file through a thread.
    """

    def __init__(self, view: memoryview, watch: Watch) -> None:
        super().__init__()
        self._view = view
        self._watch = watch
        self._position = 0

    def __len__(self) -> int:
        return len(self._view)

    def read(self, size: int | None = -1, /) -> bytes:
        self._watch.tick()
        stop = None if size is None or size < 0 else self._position + size
        piece = self._view[self._position : stop].tobytes()
        self._position += len(piece)
        return piece

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = offset + (0, self._position, len(self._view))[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def getbuffer(self) -> memoryview:
        return self._view[:]

    def getvalue(self) -> bytes:
        return self._view.tobytes()

    def close(self) -> None:
        """Stay open, for a driver that sends it again after a redirect."""

    def __exit__(self, *error: object) -> None:
        """Drop the caller's memory, which the driver's reference cycles would keep alive."""
        self._view = memoryview(b"")


def close_on_loop(close: Callable[[], Awaitable[object]]) -> None:
    async def quietly() -> None:
        with suppress(Exception):
            await close()

    future = asyncio.run_coroutine_threadsafe(quietly(), get_loop())
    # The garbage collector may bring us here on the loop's own thread.
    if threading.current_thread() is not _runner.thread:
        future.result(_CLOSE_TIMEOUT)
