"""Times reads and writes through a handle, in one process or in several that run in step."""

import multiprocessing
import os
import signal
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

from ckptmgr_aio.buffers import MIB, aligned_buffer
from ckptmgr_aio.handle import AioHandle

# The arguments of an AioHandle.
Settings = dict[str, Any]


@dataclass(frozen=True)
class Plan:
    """What to measure. Processes take `folders` and `devices` in turn."""

    folders: Sequence[str]
    devices: Sequence[str]
    operations: Sequence[str]
    sizes: Sequence[int]
    loops: int
    processes: int
    new_file: bool


@dataclass(frozen=True)
class Result:
    """One operation at one size. The rates are of all processes together, over the loops."""

    operation: str
    size: int
    aio: Settings
    direct: bool
    gb_per_s: float
    slowest: float
    fastest: float


class _Timing(NamedTuple):
    start: float
    end: float
    engine: str
    direct: bool


# By the index of the settings, the size and the operation: one timing for each loop.
_Timings = dict[tuple[int, int, str], list[_Timing]]


def measure(plan: Plan, candidates: Sequence[Settings]) -> list[Result]:
    """Run `plan` with each of `candidates`, and leave no file behind."""
    with ExitStack() as stack:
        scratch = [
            stack.enter_context(tempfile.TemporaryDirectory(prefix="ckptmgr_aio.", dir=folder))
            for folder in plan.folders
        ]
        places = [
            (os.path.join(scratch[i % len(scratch)], str(i)), plan.devices[i % len(plan.devices)])
            for i in range(plan.processes)
        ]
        if len(places) == 1:
            timings = [_time_all(plan, candidates, *places[0], lambda: None)]
        else:
            timings = _in_processes(plan, candidates, places)
    results = []
    for key, own in timings[0].items():
        index, size, operation = key
        loops = list(zip(*(process[key] for process in timings), strict=True))
        spans = [max(t.end for t in loop) - min(t.start for t in loop) for loop in loops]
        rates = [size * plan.processes / span / 1e9 for span in spans]
        direct = all(timing.direct for loop in loops for timing in loop)
        aio = {**candidates[index], "engine": own[0].engine}
        results.append(
            Result(operation, size, aio, direct, statistics.median(rates), min(rates), max(rates))
        )
    return results


def _in_processes(
    plan: Plan, candidates: Sequence[Settings], places: list[tuple[str, str]]
) -> list[_Timings]:
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    barrier = context.Barrier(len(places))
    with ExitStack() as stack:
        waiting = []
        for place in places:
            receiver, sender = context.Pipe(duplex=False)
            process = context.Process(
                target=_child, args=(sender, plan, candidates, *place, barrier.wait)
            )
            with sender:
                process.start()
            stack.enter_context(receiver)
            stack.callback(process.join)
            stack.callback(process.terminate)
            waiting.append(receiver)
        timings = []
        while waiting:
            receiver = waiting.pop(waiting.index(wait(waiting)[0]))  # type: ignore[arg-type]
            try:
                answer = receiver.recv()
            except EOFError:
                raise RuntimeError("a measuring process died; try a smaller --size") from None
            if isinstance(answer, Exception):
                raise answer
            timings.append(answer)
    return timings


def _child(sender: Connection, *args: Any) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends its children.
    try:
        sender.send(_time_all(*args))
    except Exception as error:
        sender.send(error)


def _time_all(
    plan: Plan, candidates: Sequence[Settings], path: str, device: str, meet: Callable[[], object]
) -> _Timings:
    timings: _Timings = {}
    for size in plan.sizes:
        buffer = _random_buffer(size, device)
        with AioHandle() as handle:
            _write_new(handle, buffer, path)
        # Loops go outside, so that a slow period of the disk affects all candidates alike.
        for _ in range(plan.loops):
            for index, settings in enumerate(candidates):
                with AioHandle(**settings) as handle:
                    for operation in plan.operations:
                        _prepare(plan, handle, operation, buffer, path)
                        meet()
                        timing = _time(handle, operation, buffer, path)
                        meet()
                        timings.setdefault((index, size, operation), []).append(timing)
    return timings


def _random_buffer(size: int, device: str) -> Any:
    view, noise = aligned_buffer(size), os.urandom(min(size, 4 * MIB))
    for start in range(0, size, len(noise)):
        view[start : start + len(noise)] = noise[: size - start]
    if device == "cpu":
        return view
    try:
        import torch

        return torch.frombuffer(view, dtype=torch.uint8).to(device)
    except (AssertionError, ImportError, RuntimeError) as error:  # No such device, or no torch.
        raise ValueError(f"cannot use the device {device!r}: {error}") from None


def _write_new(handle: AioHandle, buffer: Any, path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)
    handle.pwrite(buffer, path, durable=True)


def _prepare(plan: Plan, handle: AioHandle, operation: str, buffer: Any, path: str) -> None:
    if plan.new_file and operation == "write":
        os.unlink(path)
    elif plan.new_file and "write" not in plan.operations:
        _write_new(handle, buffer, path)
    if operation == "read" and hasattr(os, "posix_fadvise"):
        with open(path, "rb") as file:  # It matters where direct I/O is refused.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _time(handle: AioHandle, operation: str, buffer: Any, path: str) -> _Timing:
    kind = f"direct_{operation}s"
    before = getattr(handle.stats, kind)
    start = time.monotonic()  # This clock is the same in all processes.
    if operation == "write":
        handle.pwrite(buffer, path, durable=True)
    else:
        handle.pread(buffer, path)
    end = time.monotonic()
    return _Timing(start, end, handle.engine, getattr(handle.stats, kind) != before)
