"""bench: the speed of saves and loads on the user's own store."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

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
    as_json: opt.Json = False,
) -> None:
    """Measure save and load speed on your own store.

    It saves random tensors into a new folder within PATH, with no cache and no reuse of shards,
    and then removes that folder. It touches nothing else.

    \b
    Examples:
      ckptmgr bench /mnt/nvme
      ckptmgr bench s3://bucket/scratch --size 2GB --rounds 5
    """
    from statistics import median

    nbytes = _size(size)
    settings = replace(opt.settings(store.config), incremental=False)
    if settings.writer.type == "mock":
        raise ConfigError("writer.type is 'mock', which stores nothing that could be loaded")
    with store.open(path) as run, own_folder(run, "bench") as name:
        from ckptmgr.manager import CheckpointManager

        with CheckpointManager(
            f"{path.rstrip('/')}/{name}" if not path.endswith("://") else path + name,
            prefix=store.prefix,
            storage_options=opt.storage_options(store.storage),
            backend=store.backend,
            cache_dir=False,
            process_group=False,
            config=settings,
            progress=out.shows_bars(),
        ) as manager:
            times = _measure(manager, nbytes, rounds)
    results: dict[str, dict[str, Any]] = {
        what: {"seconds": seconds, "median": median(seconds)} for what, seconds in times.items()
    }
    for what in ("save", "load"):
        results[what]["bytes_per_second"] = nbytes / results[what]["median"]
    if as_json:
        out.say_json({"path": run.backend.url, "nbytes": nbytes, "rounds": rounds, **results})
        return
    out.say(f"{out.size_text(nbytes)} in {run.backend.url}, {out.counted(rounds, 'round')}")
    out.table(_COLUMNS, [_row(what, result) for what, result in results.items()])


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


def _measure(manager: "CheckpointManager", nbytes: int, rounds: int) -> dict[str, list[float]]:
    import torch
    from xxhash import xxh3_128_digest

    sizes = [min(_TENSOR_BYTES, nbytes - at) for at in range(0, nbytes, _TENSOR_BYTES)]
    tensors = [
        torch.rand(size // 4, generator=torch.Generator().manual_seed(at))
        for at, size in enumerate(sizes)
    ]
    objs = {"model": {f"layer{at}": tensor for at, tensor in enumerate(tensors)}}

    def digests() -> list[bytes]:
        return [xxh3_128_digest(tensor.numpy().data) for tensor in tensors]

    expected = digests()
    times: dict[str, list[float]] = {what: [] for what in _LABELS}

    @contextmanager
    def timed(what: str) -> Iterator[None]:
        start = perf_counter()
        yield
        times[what].append(perf_counter() - start)

    # Untimed: a training pays for imports, connections and fresh buffers only once.
    warm = manager.save_async(objs).result()
    manager.resume(objs, warm)
    manager.delete(warm)
    for _ in range(rounds):
        with timed("save"):
            saved = manager.save(objs)
        for tensor in tensors:
            tensor.zero_()
        with timed("load"):
            manager.resume(objs, saved)
        if digests() != expected:
            raise out.Failure(f"{saved.path} loaded with other values than were saved")
        manager.delete(saved)
        with timed("async_blocked"):
            future = manager.save_async(objs)
        manager.delete(future.result())
    return times


def _row(what: str, result: dict[str, Any]) -> list[out.Cell]:
    seconds = (result["median"], min(result["seconds"]), max(result["seconds"]))
    speed = result.get("bytes_per_second")
    rate = "" if speed is None else f"{out.size_text(speed)}/s"
    return [_LABELS[what], *(f"{each:.3f} s" for each in seconds), rate]
