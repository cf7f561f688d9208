"""Runs a save from end to end: capture, agree, plan, snapshot if async, and commit."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ckptmgr.errors import ConfigError
from ckptmgr.format.checkpoint import Checkpoint, Stats, checkpoint_of
from ckptmgr.format.files import describe
from ckptmgr.format.index import INDEX
from ckptmgr.format.manifest import Manifest
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.memory import devices_of
from ckptmgr.pipeline.save.agreement import agree
from ckptmgr.pipeline.save.background import Background, SaveFuture
from ckptmgr.pipeline.save.commit import Commit, Committer
from ckptmgr.pipeline.save.compressing import to_store
from ckptmgr.pipeline.save.decoupled import WriterProcess
from ckptmgr.pipeline.save.indexing import (
    Contribution,
    Save,
    manifest_of,
    write_index,
    write_section,
)
from ckptmgr.pipeline.save.labels import read_labels, step_or_none
from ckptmgr.pipeline.save.layout import Planner
from ckptmgr.pipeline.save.nan_sample import NanSample
from ckptmgr.pipeline.save.overlap import StepGuard
from ckptmgr.pipeline.save.snapshot import COPY_THREADS, Snapshot, staged_bounds
from ckptmgr.pipeline.save.source import ShardSource
from ckptmgr.pipeline.save.staging import StagingBuffer
from ckptmgr.state.save.capture import capture
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.sources import FileSource, Source
from ckptmgr.storage.replication.replicated_run import ReplicatedRun
from ckptmgr_aio.cancel import CancelScope
from ckptmgr_aio.device import DeviceCopier, wait_for_pinned
from ckptmgr_aio.forks import ForkSafe
from ckptmgr_aio.locks import ReleaseOnError
from ckptmgr_aio.pool import Pool

logger = logging.getLogger(__name__)

# A shorter wait for the previous save is not worth a warning.
_LONG_WAIT_SECONDS = 1.0


class Saver(ForkSafe):
    """An async save is the blocking one, run on a snapshot and on another thread."""

    def __init__(self, context: Context, replicated: ReplicatedRun) -> None:
        self._context, self._replicated = context, replicated
        is_local = all(run.backend.local_path is not None for run in replicated.runs)
        self._planner = Planner(context.config, is_local=is_local)
        self._committer = Committer(context, replicated)
        self._background = Background()
        self._pool = Pool(COPY_THREADS, "ckptmgr-copy")
        self._guards: list[StepGuard] = []
        self._has_warned_of_wait = False
        super().__init__()

    def _reset(self) -> None:
        # A forked child gets its own: its parent's staging buffer and process may be in use.
        self._staging = StagingBuffer()
        backend = self._replicated.primary.backend
        self._process = WriterProcess(self._context, backend, self._staging)
        self._lock = threading.RLock()
        self._holder: int | None = None
        self._remove_guards()

    def save(self, objs: Any, step: Any, metrics: Any, metadata: Any) -> Checkpoint:
        with self._turn_to_save(self._context.shows_bars) as progress, ExitStack() as stack:
            save = self._prepare(stack, objs, step, metrics, metadata, progress)
            views = [save.layout.views(shard) for shard in save.layout.shards]
            copier = DeviceCopier(devices_of(view for shard in views for view in shard))
            sources = [
                ShardSource(shard, tensors, copier)
                for shard, tensors in zip(save.layout.shards, views, strict=True)
            ]
            return self._store(save, partial(self._write, save, save.sample.watching(sources)))

    def save_async(
        self, objs: Any, step: Any, metrics: Any, metadata: Any, overlap: bool
    ) -> Future[Checkpoint]:
        future, stack = SaveFuture(), ExitStack()
        # A bar from the background would garble the training's own output.
        with self._turn_to_save(bars=False) as progress:
            try:
                save = self._prepare(stack, objs, step, metrics, metadata, progress)
                snapshot, guard = self._snapshot(stack, save, overlap)
                self._background.start(future, partial(self._finish, stack, save, snapshot, guard))
            except BaseException:
                # After a Ctrl-C the thread may have begun. Then the save goes on, and it unwinds.
                if not future.withdraw():
                    raise
                with stack:
                    raise
        return future

    @property
    def is_within(self) -> bool:
        """Whether a save waits for the caller: a future's callback, or a signal handler."""
        return self._holder == threading.get_ident() or self._background.is_current

    def join(self) -> None:
        """Wait for the pending save, and leave its failure to the next `wait` or save."""
        with self._turn():
            pass

    def wait(self) -> None:
        with self._turn() as is_nested:
            if not is_nested:
                self._background.raise_failure()

    def close(self) -> None:
        """Release the snapshot's memory and the writer process, once no save uses them."""
        with self._turn() as is_nested:
            if is_nested:
                return
            self._process.close()
            self._staging.close()
            self._pool.close()

    @contextmanager
    def _turn(self) -> Iterator[bool]:
        """No save is pending within, and no other thread makes one.

        That does not hold if it gives True: then this thread, as in a signal handler, has
        interrupted its own turn, and can neither wait for that nor touch what it uses.
        """
        if self._holder == threading.get_ident():
            yield True
            return
        while True:
            # Outside the lock, which a callback of the pending save may need.
            self._background.join()
            with ReleaseOnError(self._lock), self._lock:
                try:
                    self._holder = threading.get_ident()
                    if self._background.is_idle:
                        if not self._background.is_current:
                            self._remove_guards()
                        yield False
                        return
                finally:
                    self._holder = None

    @contextmanager
    def _turn_to_save(self, bars: bool) -> Iterator[Progress]:
        progress, start, must_wait = (
            Progress(bars),
            time.perf_counter(),
            not self._background.is_idle,
        )
        with self._turn() as is_nested:
            if is_nested:
                raise ConfigError(
                    "A save was called in the middle of another, as from a signal handler. "
                    "Save from the training loop instead: SaveSchedule tells it of a signal."
                )
            if must_wait:
                self._note_wait(progress, time.perf_counter() - start)
            with self._background.raising_failure_afterwards():
                yield progress

    def _note_wait(self, progress: Progress, seconds: float) -> None:
        progress.spent("wait", seconds)
        if seconds >= _LONG_WAIT_SECONDS and self._context.leads and not self._has_warned_of_wait:
            self._has_warned_of_wait = True
            logger.warning(
                "The training waited %.1f s for the previous save to %s, since saves come faster "
                "than they are stored. Save less often, or to a local disk with the store as a "
                "mirror. Later waits show only in stats.seconds['wait']",
                seconds,
                self._context.run_url,
            )

    def _remove_guards(self) -> None:
        while self._guards:
            self._guards.pop().remove()

    def _snapshot(self, stack: ExitStack, save: Save, overlap: bool) -> tuple[Snapshot, StepGuard]:
        if not isinstance(overlap, bool):
            raise ConfigError(f"overlap must be True or False, not {overlap!r}")
        guard = StepGuard(save.captured.optimizers if overlap else (), save.layout.tensors)
        with save.progress.phase("snapshot"):
            self._process.prepare(staged_bounds(save.layout)[-1], torch.cuda.is_initialized())
            snapshot = Snapshot(save.layout, self._staging, self._pool, guard.deferred)
            snapshot.copy_now()
        stack.callback(guard.release)
        self._guards.append(guard)
        guard.install()
        return snapshot, guard

    def _prepare(
        self,
        stack: ExitStack,
        objs: Any,
        step: Any,
        metrics: Any,
        metadata: Any,
        progress: Progress,
    ) -> Save:
        context = self._context
        # What can fail on one rank alone runs within the collective, which tells the others.
        collective = context.collective("save", step_or_none(step))
        cleanup = stack.enter_context(ExitStack())
        stack.enter_context(collective)
        if self._replicated.lineage.must_resume:
            raise ConfigError(
                f"{context.run_url} was rolled back, and a save of the state in memory would undo "
                "that. Call resume first"
            )
        collective.follow(progress)
        with progress.phase("capture"):
            wait_for_pinned(metrics.values() if isinstance(metrics, Mapping) else ())
            labels = read_labels(step, metrics, metadata)
            backend = self._replicated.primary.backend
            captured = capture(
                objs,
                allow_pickle=context.allow_pickle,
                rank=collective.rank,
                world_size=collective.size,
                scratch=lambda: stack.enter_context(backend.temporary_folder()),
            )
            # After the capture, since a `state_dict` may itself queue copies to the host.
            wait_for_pinned(block for tensor in captured.tensors for _, block in tensor.blocks)
        with progress.phase("plan"):
            validation = context.config.tag_validation
            agreement, layout = agree(collective, captured, self._planner, validation)
        return Save(
            collective, progress, labels, captured, agreement, layout, cleanup, NanSample(layout)
        )

    def _finish(
        self, stack: ExitStack, save: Save, snapshot: Snapshot, guard: StepGuard
    ) -> Checkpoint:
        def write(commit: Commit) -> None:
            scope = CancelScope(save.collective.check)
            if not scope.run(self._process.write, snapshot.extents, commit):
                self._write(save, snapshot.sources, commit)
            guard.check()
            save.sample.read_whole(snapshot.sources)

        with self._context.events.failures("save"), stack:
            with save.progress.phase("overlap"):
                guard.copy(snapshot.copy_rest)
            return self._store(save, write)

    def _write(self, save: Save, sources: Sequence[Source], commit: Commit) -> None:
        pairs = zip(sources, save.layout.shards, strict=True)
        self._committer.write(commit, [to_store(source, shard.widths) for source, shard in pairs])

    def _store(self, save: Save, write_shards: Callable[[Commit], None]) -> Checkpoint:
        committer, writer = self._committer, self._context.config.writer

        def write(commit: Commit) -> Contribution:
            with save.progress.phase("write"):
                write_shards(commit)
                committer.write(commit, [FileSource(f.name, f.path) for f in save.agreement.files])
                return write_section(committer, commit, save)

        def finish(commit: Commit, reports: list[Contribution]) -> Manifest:
            return write_index(committer, commit, save, reports)

        if writer.type == "mock":
            logger.warning("writer.type is mock: this save is timed, and NO checkpoint is stored")
            write(commit := Commit(save.collective, save.progress))
            saved = checkpoint_of(manifest_of(commit, save, describe(INDEX, b""), set()), -1, "")
        else:
            saved = committer.commit(
                save.collective, save.progress, save.cleanup, write, finish, Contribution
            )
            logger.info("Saved %s (step %s)", saved.path, saved.step)
        if saved.saw_nan and save.collective.rank == 0:
            logger.warning(
                "%s has NaN among its parameters. Pruning keeps the newest checkpoint without NaN",
                saved.path,
            )
        stats = save.progress.stats()
        if writer.show_statistics:
            _show(stats)
        return replace(saved, stats=stats)


def _show(stats: Stats) -> None:
    # The user asked for it, so it must show even where logging was never set up.
    level = logging.INFO if logger.isEnabledFor(logging.INFO) else logging.WARNING
    saved = stats.bytes_saved_by_compression
    phases = f"{saved} saved by compression; " * bool(saved)
    phases += ", ".join(f"{name} {seconds:.3f} s" for name, seconds in stats.seconds.items())
    message = "Save statistics: %d bytes written, %d uploaded, %d reused; %s"
    logger.log(
        level, message, stats.bytes_written, stats.bytes_uploaded, stats.bytes_reused, phases
    )
