"""The public verbs."""

from __future__ import annotations

import builtins
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from ckptmgr.config import CheckpointConfig, read_config
from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.pipeline.closer import Closer
from ckptmgr.pipeline.context import CacheDir, Context
from ckptmgr.pipeline.events import EventHandler, Events
from ckptmgr.retention import Rule
from ckptmgr.storage.backends.paths import Location, Options, normalize_url
from ckptmgr.storage.catalog.search import Search
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.replication.replicated_run import ReplicatedRun

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader
    from ckptmgr.pipeline.nodes.run import NodeLocalRun
    from ckptmgr.pipeline.save.saver import Saver

logger = logging.getLogger(__name__)

Config = CheckpointConfig | Mapping[str, Any] | Location | None
Objects = Mapping[str, Any] | Sequence[Any]


class CheckpointManager:
    """Numbered, atomic, verified checkpoints under one folder or URL. Opening one touches nothing.

    Args:
        path: A local path or any fsspec URL.
        prefix: Checkpoints are the folders `<prefix>.<number>`.
        keep: What each save leaves: None for all, an int for the last n, or a rule.
        storage_options: Handed to fsspec.
        backend: A registered backend's name. By default it follows from the URL.
        cache_dir: The local cache of a remote run; False for none. By default
            `$CKPTMGR_CACHE_DIR`, else the user's cache folder.
        trainer_id: Names this process's part of the cache. By default the rank, else 0.
        mirrors: URLs, or (URL, storage_options) pairs, that get a copy of each checkpoint.
        process_group: The ranks that save together. By default all; False to act alone.
        config: A `CheckpointConfig`, a dict, or the path of a JSON file.
        allow_pickle: Lets other types be saved, and loaded, with pickle, which can run code.
        progress: Whether long work shows a bar. By default, when stderr is a terminal.
        node_local: Whether `path` is a folder on each node's own disk. Each node then keeps its
            ranks' files, and those of `peer_copies` other nodes.
        on_event: Called with each `CheckpointEvent`, in order, on a thread of the manager.
    """

    _saver: Saver | None = None
    _nodes: NodeLocalRun | None = None

    def __init__(
        self,
        path: Location,
        *,
        prefix: str = "checkpoint",
        keep: int | Rule | None = None,
        storage_options: Options | None = None,
        backend: str | None = None,
        cache_dir: CacheDir = None,
        trainer_id: str | int | None = None,
        mirrors: Sequence[Location | tuple[Location, Options]] = (),
        process_group: Any = None,
        config: Config = None,
        allow_pickle: bool = False,
        progress: bool | None = None,
        node_local: bool = False,
        on_event: EventHandler | None = None,
    ) -> None:
        self._events = events = Events(on_event)
        where: dict[str, Any] = {
            "prefix": prefix,
            "keep": keep,
            "storage_options": storage_options,
            "backend": backend,
            "mirrors": mirrors,
            "config": read_config(config),
        }
        how: dict[str, Any] = {
            "prefix": prefix,
            "config": where["config"],
            "cache_dir": cache_dir,
            "trainer_id": trainer_id,
            "process_group": process_group,
            "allow_pickle": allow_pickle,
            "progress": progress,
        }
        #: What the verbs that only read see: in a node-local run, this node and the mirrors.
        self._visible = self._replicated = ReplicatedRun(path, emit=events.emit, **where)
        self._context = Context(run_url=self._replicated.primary.backend.url, events=events, **how)
        if not isinstance(node_local, bool):
            raise ConfigError(f"node_local must be True or False, not {node_local!r}")
        if node_local:
            from ckptmgr.pipeline.nodes.run import NodeLocalRun

            self._nodes = NodeLocalRun(
                self._visible, self._context, path, emit=events.emit, **where
            )
            self._replicated = self._nodes
        self._closer = Closer(self, self._context, self._replicated)
        # A copy may be opened in another working folder, so it gets no relative path.
        where["mirrors"] = [
            (normalize_url(each[0]), each[1])
            if isinstance(each, tuple | builtins.list)
            else normalize_url(each)
            for each in mirrors
        ]
        how |= {"cache_dir": self._context.cache_dir, "node_local": node_local}
        self._reopen = partial(CheckpointManager, normalize_url(path), **where | how)

    def save(
        self,
        objs: Objects,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Save `objs` under the next number. The checkpoint is durable when this returns."""
        with self._events_of("save"):
            return self._saving().save(objs, step, metrics, metadata)

    def save_async(
        self,
        objs: Objects,
        *,
        step: int | None = None,
        metrics: Mapping[str, Any] | None = None,
        metadata: Mapping[str, Any] | None = None,
        overlap: bool = False,
    ) -> Future[Checkpoint]:
        """Snapshot `objs`, and save them in the background. It first waits for the last save.

        With `overlap`, the optimizers' parameters and state are copied in the background too, and
        until then only `optimizer.step` may change them. A failure is set on the future; if it is
        not taken there, the next `save`, `save_async`, `wait` or `close` raises it.
        """
        with self._events.failures("save"):
            return self._saving().save_async(objs, step, metrics, metadata, overlap)

    def resume(
        self,
        objs: Objects,
        number: int | Checkpoint | None = None,
        *,
        missing_ok: bool = True,
        strict: bool | Collection[str] = True,
    ) -> Checkpoint | None:
        """Load the newest intact checkpoint, or exactly `number`, into `objs`.

        Gives None only if `missing_ok`, no number was given, and storage answered that the run is
        empty. `strict` is a bool, or the names of the objects whose keys must all match.
        """
        from ckptmgr.pipeline.load.resume import resume_objects

        with self._events_of("resume"):
            self._join()
            select = self._nodes.select_for_resume if self._nodes else self._replicated.select
            selection = select(number)
            resumed = resume_objects(self._context, selection, objs, strict)
            if resumed is None and not missing_ok:
                raise selection.empty_error()
            self._replicated.lineage.resumed(selection, in_place=True)
            self._closer.arm(self._saver)
            if resumed is not None:
                self._events.emit("resumed", resumed, f"Resumed from {resumed.path}")
            return resumed

    def load(
        self, number: int | Checkpoint | None = None, *, keys: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The saved objects, as plain values and whole CPU tensors.

        `keys` are names of objects, or key paths such as `model/layers.0`, in which `*` stands for
        any text. The result has only what they lead to, in the same nesting.
        """
        from ckptmgr.pipeline.load.resume import load_objects

        with self._events_of("load"):
            self._join()
            selection = self._visible.select(number)
            loaded = load_objects(self._context, selection, keys)
            self._replicated.lineage.resumed(selection, in_place=False)
            return loaded

    def open(self, number: int | Checkpoint | None = None) -> CheckpointReader:
        """The newest checkpoint, or `number`, as a mapping that reads only what is asked for."""
        from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader

        self._join()
        return CheckpointReader(self._visible.select(number), self._context)

    def list(self) -> builtins.list[Checkpoint]:
        """The committed checkpoints, oldest first."""
        return self._visible.list()

    def latest(self) -> Checkpoint | None:
        """The checkpoint that a resume would try first, or None if the run is empty."""
        return self._visible.latest()

    def best(self, metric: str, mode: Literal["min", "max"] = "min") -> Checkpoint | None:
        """The checkpoint with the lowest `metric`, or with `mode="max"` the highest.

        If none has it, this warns and gives None, which `resume` takes for the newest. See `find`.
        """
        return self._visible.best(metric, mode)

    def find(
        self,
        *,
        step: int | None = None,
        best: str | None = None,
        mode: Literal["min", "max"] = "min",
    ) -> Checkpoint:
        """The last checkpoint saved at `step`, or the best by the metric `best`, as `best` ranks.

        It first waits for a pending save. If none fits, it raises `CheckpointNotFoundError`.
        """
        search = Search(step, best, mode)
        self._join()
        return self._visible.find(search)

    def follow(
        self,
        after: int | Checkpoint | None = None,
        *,
        unscored: str | None = None,
        timeout: float | None = None,
        interval: float = 5.0,
    ) -> Iterator[Checkpoint]:
        """Yield the checkpoints numbered above `after`, in order, and then each new one, once.

        It passes over those that have the metric `unscored`, looks every `interval` seconds, and
        ends after `timeout` seconds with nothing new. It only reads.
        """
        return self._visible.follow(after, unscored, timeout, interval)

    def set_metrics(self, number: int | Checkpoint, metrics: Mapping[str, Any]) -> Checkpoint:
        """Add metrics to a checkpoint, from any process. For one name the later call wins.

        They are durable when this returns. It raises if a prune has removed the checkpoint first.
        """
        from ckptmgr.pipeline.save.labels import read_labels
        from ckptmgr_aio.device import wait_for_pinned

        wait_for_pinned(metrics.values() if isinstance(metrics, Mapping) else ())
        with self._visible.explaining_steps(number):
            return self._visible.set_metrics(number, read_labels(None, metrics, None).metrics)

    def rollback(self, number: int | Checkpoint) -> Checkpoint:
        """Verify an older checkpoint, and commit it again as the newest. It removes nothing.

        Every rank calls it, and other writers must be stopped first. This manager then refuses to
        save until it has resumed.
        """
        from ckptmgr.pipeline.save.rollback import Rollback

        self._join()
        self._closer.arm(self._saver)
        with self._events_of("rollback"):
            if self._nodes:
                from ckptmgr.pipeline.nodes.rollback import PartRollback

                return PartRollback(self._context, self._nodes, number).run()
            return Rollback(self._context, self._replicated, number).run()

    def prune(
        self, keep: int | Rule | None = None, *, dry_run: bool = False, verify: bool = False
    ) -> builtins.list[Checkpoint]:
        """Remove what `keep`, by default the manager's rule, does not keep, and return that.

        The newest and the pinned always stay. With `verify`, the newest is read through first.
        """
        with self._events_of("prune"):
            if self._nodes:
                self._join()
            return self._replicated.prune(keep, dry_run=dry_run, verify=verify)

    def delete(self, number: int | Checkpoint) -> None:
        """Remove one checkpoint. Its number is never used again."""
        with self._changing(number):
            self._replicated.delete(number)

    def pin(self, number: int | Checkpoint) -> None:
        """Protect a checkpoint from pruning and deletion."""
        with self._changing(number):
            self._replicated.pin(number)

    def unpin(self, number: int | Checkpoint) -> None:
        """Undo `pin`."""
        with self._changing(number):
            self._replicated.unpin(number)

    def verify(self, number: int | Checkpoint | None = None) -> Checkpoint:
        """Check every byte of the newest checkpoint, or of `number`, in the store itself."""
        with self._events_of():
            return self._replicated.verify(number, Progress(self._context.shows_bars))

    def gc(self, older_than: timedelta | None = None) -> builtins.list[str]:
        """Remove what dead writers left behind, and return the paths.

        A save counts as dead once its claim is `older_than`, by default `claim_timeout`.
        """
        return self._visible.gc(older_than)

    def wait(self) -> None:
        """Finish the pending save and the copies to mirrors, and raise if either failed."""
        with self._events_of():
            self._closer.wait(self._saver)

    def close(self) -> None:
        """`wait`, then release memory, threads and connections. The manager stays usable."""
        self._join()
        with ExitStack() as stack:
            stack.callback(self._closer.disarm)
            stack.callback(self._replicated.close)
            stack.callback(self._context.close)
            if self._saver is not None:
                stack.callback(self._saver.close)
            self.wait()

    def __enter__(self) -> CheckpointManager:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            self.close()
        except Exception as failure:
            if error is None or (isinstance(error, SystemExit) and not error.code):
                raise
            logger.error("While closing after another error: %s", failure)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy, as for a spawned process, is opened anew and has no save pending."""
        return self._reopen, (), (self._events.handler,) if self._events.pickles() else None

    def __setstate__(self, state: tuple[EventHandler]) -> None:
        """The handler comes after the opening, since it may refer to this manager."""
        (self._events.handler,) = state

    def __copy__(self) -> CheckpointManager:
        return self._reopen(on_event=self._events.handler)

    def __deepcopy__(self, memo: object) -> CheckpointManager:
        """It tells the same tracker."""
        return self.__copy__()

    def __repr__(self) -> str:
        return f"CheckpointManager({self._context.run_url!r})"

    @contextmanager
    def _events_of(self, verb: str | None = None) -> Iterator[None]:
        """Ends once the handler has had the events so far. A failure of `verb` is one of them."""
        try:
            with self._events.failures(verb) if verb else nullcontext():
                yield
        except Exception:
            self._flush_events()
            raise
        self._flush_events()

    def _changing(self, number: int | Checkpoint) -> AbstractContextManager[None]:
        """In a node-local run a change is a collective call, so it follows the pending save."""
        if self._nodes:
            self._join()
        return self._visible.explaining_steps(number)

    def _flush_events(self) -> None:
        # There, the handler may be waiting for the very save that has called this.
        if self._saver is None or not self._saver.is_within:
            self._events.flush()

    def _saving(self) -> Saver:
        saver = self._saver
        if saver is None:
            if self._nodes:
                from ckptmgr.pipeline.nodes.commit import PartSaver

                saver = PartSaver(self._context, self._nodes)
            else:
                from ckptmgr.pipeline.save.saver import Saver

                saver = Saver(self._context, self._replicated)
            # Atomic, so that two threads which save for the first time get the same one.
            saver = vars(self).setdefault("_saver", saver)
        self._closer.arm(saver)
        return saver

    def _join(self) -> None:
        if self._saver is not None:
            self._saver.join()


class ReadOptions(TypedDict, total=False):
    """The arguments of `CheckpointManager` that reading has a use for."""

    prefix: str
    storage_options: Options | None
    backend: str | None
    cache_dir: CacheDir
    trainer_id: str | int | None
    config: Config
    allow_pickle: bool
    progress: bool | None


def load(
    path: Location, *, keys: Iterable[str] | None = None, **options: Unpack[ReadOptions]
) -> dict[str, Any]:
    """Load one checkpoint folder under any name, or a run's newest intact checkpoint.

    The result is that of `CheckpointManager.load`. The options are the manager's `prefix`,
    `storage_options`, `backend`, `cache_dir`, `trainer_id`, `config`, `allow_pickle`, `progress`.
    """
    from ckptmgr.pipeline.load.resume import load_objects

    with _reader_of(path, options, False) as manager:
        return load_objects(manager._context, manager._replicated.select(or_folder=True), keys)


def open_checkpoint(path: Location, **options: Unpack[ReadOptions]) -> CheckpointReader:
    """`CheckpointManager.open`, with the paths and options of `load`. Close it, or use `with`."""
    from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader, on_close

    with ExitStack() as stack:
        manager = stack.enter_context(_reader_of(path, options, False))
        reader = CheckpointReader(manager._replicated.select(or_folder=True), manager._context)
        on_close(reader, stack.pop_all().close)
        return reader


def restore(
    path: Location,
    objs: Objects,
    *,
    strict: bool | Collection[str] = True,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
    on_shape: Literal["raise", "skip", "overlap"] = "raise",
    process_group: Any = None,
    **options: Unpack[ReadOptions],
) -> Checkpoint:
    """Like `load`, but into `objs`, as `CheckpointManager.resume` does. Raises if nothing is there.

    `rename` maps prefixes of saved key paths to live ones, or to None for what is left alone. It
    may also be a function of a key path. `on_shape` says what a tensor of another shape does:
    "raise", "skip", or "overlap", which fills the leading box that both shapes have.

    Under torch.distributed every rank calls it, unless `process_group` is False.
    """
    from ckptmgr.pipeline.load.resume import resume_objects

    with _reader_of(path, options, process_group) as manager:
        selection = manager._replicated.select(or_folder=True)
        restored = resume_objects(manager._context, selection, objs, strict, rename, on_shape)
        if restored is None:
            raise selection.empty_error()
        return restored


def _reader_of(path: Location, options: Mapping[str, Any], process_group: Any) -> CheckpointManager:
    if unknown := sorted(options.keys() - ReadOptions.__annotations__.keys()):
        known = ", ".join(ReadOptions.__annotations__)
        raise TypeError(f"Unexpected keyword argument {unknown[0]!r}. The options are: {known}")
    return CheckpointManager(path, process_group=process_group, **options)
