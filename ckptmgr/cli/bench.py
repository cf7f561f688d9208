"""bench: the speed of saves and loads on the user's own store."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any, cast

from typer import Argument, Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli.own_folder import own_folder
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.manager import CheckpointManager

_TENSOR_BYTES = 16 << 20
_LABELS = {"save": "save", "load": "load", "async_blocked": "save_async blocks for"}
_COLUMNS = (
    out.Column(""),
    *(out.Column(title, right=True) for title in ("median", "fastest", "slowest", "speed")),
)


def bench(
    store: opt.Store,
    path: Annotated[str, Argument(metavar="PATH", help="A folder or a URL to measure in.")],
    size: Annotated[
        str, Option("--size", metavar="SIZE", help="The size of the checkpoint.")
    ] = "500MB",
    rounds: Annotated[int, Option("--rounds", metavar="N", min=1, help="How often.")] = 3,
    compression: Annotated[
        str | None,
        Option("--compression", metavar="zstd", help="Compare compressed with plain checkpoints."),
    ] = None,
    as_json: opt.Json = False,
) -> None:
    """Measure save and load speed on your own store.

    It saves random tensors into a new folder within PATH, with no cache and no reuse of shards,
    and then removes that folder. It touches nothing else.

    \b
    Examples:
      ckptmgr bench /mnt/nvme
      ckptmgr bench s3://bucket/scratch --size 2GB --rounds 5
      ckptmgr bench s3://bucket/scratch --compression zstd
    """
    nbytes = _size(size)
    settings = replace(opt.settings(store.config), incremental=False)
    if settings.writer.type == "mock":
        raise ConfigError("writer.type is 'mock', which stores nothing that could be loaded")
    configs = [settings]
    if compression is not None:
        configs = [replace(settings, compression=each) for each in (None, cast(Any, compression))]
    with store.open(path) as run, own_folder(run, "bench") as name, ExitStack() as stack:
        folder = path + name if path.endswith("://") else f"{path.rstrip('/')}/{name}"
        managers = [stack.enter_context(store.manager(folder, config)) for config in configs]
        results = _measure(managers, nbytes, rounds)
    if as_json:
        head = {"path": run.backend.url, "nbytes": nbytes, "rounds": rounds}
        out.say_json(head | results[0] | ({"compressed": results[1]} if results[1:] else {}))
        return
    out.say(f"{out.size_text(nbytes)} in {run.backend.url}, {out.counted(rounds, 'round')}")
    rows = [
        _row(label + (", compressed" if config.compression else ""), result[what])
        for what, label in _LABELS.items()
        for config, result in zip(configs, results, strict=True)
    ]
    out.table(_COLUMNS, rows)
    if configs[-1].compression:
        stored = results[-1]["stored_nbytes"]
        out.say(f"Compressed, it takes {out.size_text(stored)}: {stored / nbytes:.0%} of its size")


def _size(text: str) -> int:
    from ckptmgr.config.values import size

    try:
        nbytes = int(size(4)(text))
    except ValueError as error:
        raise ConfigError(f"--size is {text!r}, but {error}") from None
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if 2 * nbytes > memory:
        raise ConfigError(
            f"--size is {text!r}, but the tensors and a snapshot of them must fit into the "
            f"{out.size_text(memory)} of memory"
        )
    return nbytes - nbytes % 4


def _measure(
    managers: Sequence["CheckpointManager"], nbytes: int, rounds: int
) -> list[dict[str, Any]]:
    """The results of each manager. They take turns, since the speed of a store drifts."""
    import torch
    from xxhash import xxh3_128_digest

    sizes = [min(_TENSOR_BYTES, nbytes - at) for at in range(0, nbytes, _TENSOR_BYTES)]
    # Normally distributed, so that they compress as trained weights do.
    tensors = [
        torch.randn(size // 4, generator=torch.Generator().manual_seed(at))
        for at, size in enumerate(sizes)
    ]
    objs = {"model": {f"layer{at}": tensor for at, tensor in enumerate(tensors)}}

    def digests() -> list[bytes]:
        return [xxh3_128_digest(tensor.numpy().data) for tensor in tensors]

    expected = digests()
    all_times: list[dict[str, list[float]]] = [{what: [] for what in _LABELS} for _ in managers]
    stored = []
    # Untimed: a training pays for imports, connections and fresh buffers only once.
    for manager in managers:
        warm = manager.save_async(objs).result()
        stored.append(warm.nbytes)
        manager.resume(objs, warm)
        manager.delete(warm)
    for manager, times in rounds * list(zip(managers, all_times, strict=True)):
        with _timed(times["save"]):
            saved = manager.save(objs)
        for tensor in tensors:
            tensor.zero_()
        with _timed(times["load"]):
            manager.resume(objs, saved)
        if digests() != expected:
            raise out.Failure(f"{saved.path} loaded with other values than were saved")
        manager.delete(saved)
        with _timed(times["async_blocked"]):
            future = manager.save_async(objs)
        manager.delete(future.result())
    return [_summary(times, nbytes, size) for times, size in zip(all_times, stored, strict=True)]


@contextmanager
def _timed(seconds: list[float]) -> Iterator[None]:
    start = perf_counter()
    yield
    seconds.append(perf_counter() - start)


def _summary(times: dict[str, list[float]], nbytes: int, stored: int) -> dict[str, Any]:
    from statistics import median

    results: dict[str, Any] = {
        what: {"seconds": seconds, "median": median(seconds)} for what, seconds in times.items()
    }
    for what in ("save", "load"):
        results[what]["bytes_per_second"] = nbytes / results[what]["median"]
    return results | {"stored_nbytes": stored}


def _row(label: str, result: dict[str, Any]) -> list[out.Cell]:
    seconds = (result["median"], min(result["seconds"]), max(result["seconds"]))
    speed = result.get("bytes_per_second")
    rate = "" if speed is None else f"{out.size_text(speed)}/s"
    return [label, *(f"{each:.3f} s" for each in seconds), rate]
