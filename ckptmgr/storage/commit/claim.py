"""A save under way, from its claim to its commit."""

import json
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ckptmgr.errors import StorageError
from ckptmgr.format.checkpoint import Checkpoint, checkpoint_of
from ckptmgr.format.manifest import MANIFEST, decode_manifest
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.catalog.catalog import Catalog
from ckptmgr.storage.catalog.names import ALIVE, CLAIM, PINNED, RunLayout, has_marker
from ckptmgr.storage.catalog.replica import Replica
from ckptmgr.storage.commit.removal import collect, remove_tree, remove_unwhole

logger = logging.getLogger(__name__)

_HEARTBEATS_PER_TIMEOUT = 5
_MAX_CLAIM = 4096
# An error or a Ctrl-C is waiting to be raised, so cleaning up retries only this long. gc follows.
_CLEANING_SECONDS = 3.0


def read_claim(backend: Backend, tmp: str) -> dict[str, Any] | None:
    """The claim of a `.tmp` folder: None without one, and empty if it cannot be parsed."""
    try:
        claim = json.loads(backend.read(f"{tmp}/{CLAIM}", 0, _MAX_CLAIM))
    except FileNotFoundError:
        return None
    except (ValueError, RecursionError):
        return {}
    return claim if isinstance(claim, dict) else {}


def claim_owner(backend: Backend, tmp: str) -> str | None:
    """The id in the claim of a `.tmp` folder: None without a claim, "" if it cannot be parsed."""
    claim = read_claim(backend, tmp)
    return None if claim is None else str(claim.get("id", ""))


def claim_visible(backend: Backend, prefix: str, number: int, checkpoint_id: str) -> bool:
    """Whether this process sees the claim that another made, and so shares its folder."""
    tmp = RunLayout(prefix).tmp(number)
    if claim_owner(backend, tmp) == checkpoint_id:
        return True
    # An NFS client remembers that a name was absent, until it lists the folder again.
    backend.list("")
    backend.list(tmp)
    return claim_owner(backend, tmp) == checkpoint_id


class Claim:
    """The right to publish under `number`. A thread of its own sends heartbeats until it ends.

    Files go to `folder`. Where the publish is a rename, that is a folder within the `.tmp` folder,
    named at random: once a collector has renamed it away, no other can be taken for it.
    """

    def __init__(
        self, catalog: Catalog, number: int, checkpoint_id: str, on_end: Callable[[int], None]
    ) -> None:
        # On demand, so that `ls` starts fast.
        from ckptmgr.storage.commit.liveness import WriterLock
        from ckptmgr_aio.forks import Creator

        self.number = number
        self.id = checkpoint_id
        #: A node sets this to publish a part. That needs a backend which renames.
        self.manifest_name = MANIFEST
        self._catalog = catalog
        self._backend = catalog.backend
        self._tmp = catalog.layout.tmp(number)
        self._final = catalog.layout.final(number)
        self._url = self._backend.url_of(self._final)
        self.folder = f"{self._tmp}/{os.urandom(8).hex()}" if self._backend.renames else self._final
        self._on_end = on_end
        self._creator = Creator()
        self._may_clean = True
        self._has_heartbeat = False
        self._ended = threading.Event()
        self._heartbeat_lock = threading.Lock()
        self._writer_lock = WriterLock(self._backend, f"{self._tmp}/{CLAIM}")

    def start(self) -> None:
        """Make the folder for the files, and start the heartbeat."""
        try:
            if self._backend.renames:
                self._make_folder()
            # Python 3.12 starts no thread at exit. That save then has the whole timeout, no more.
            with suppress(RuntimeError):
                threading.Thread(target=self._heartbeat, name="ckptmgr-claim", daemon=True).start()
        except BaseException:
            self.abandon()
            raise

    def publish(
        self, manifest_bytes: bytes, sizes: Mapping[str, int], *, pinned: bool = False
    ) -> Checkpoint:
        """Check the files, publish, confirm and release. On return the checkpoint is durable."""
        if self._creator.is_other or self._ended.is_set():
            raise StorageError(f"The claim on {self._url} has ended, or is another process's")
        try:
            manifest = decode_manifest(manifest_bytes, self._url)
            if pinned:
                self._add(PINNED, b"")
            if self._backend.renames:
                self._publish_by_rename(manifest_bytes, sizes)
            else:
                self._publish_by_create(manifest_bytes, sizes)
        finally:
            self.leave()
        self._release()
        replica = Replica(
            self._backend, self._final, manifest, manifest_bytes, manifest_name=self.manifest_name
        )
        self._catalog.note_commit(self.number, replica, pinned)
        return checkpoint_of(manifest, self.number, self._url, pinned)

    def abandon(self) -> None:
        """Remove what a failed save left, unless a publish was tried. It never raises."""
        if self._creator.is_other:
            return
        self.leave()
        may_clean, self._may_clean = self._may_clean, False
        if not may_clean:
            return
        from ckptmgr_aio.cancel import CancelScope  # On demand, so that `ls` starts fast.

        deadline = time.monotonic() + _CLEANING_SECONDS
        try:
            with self._heartbeat_lock:
                CancelScope(lambda: time.monotonic() > deadline, shield=True).run(self._clean_up)
        except Exception as error:
            logger.warning("Could not clean up after %s; gc will: %s", self._url, error)

    def _clean_up(self) -> None:
        if self._backend.renames:
            # First, since a full disk has no room for the marker.
            remove_tree(self._catalog, self.folder)
        collect(self._catalog, self.number, highest=self.number >= self._catalog.names().top)

    def leave(self) -> None:
        """Stop the heartbeat, and leave the files to gc."""
        if not self._creator.is_other and not self._ended.is_set():
            self._ended.set()
            self._writer_lock.close()
            self._on_end(self.number)

    def _publish_by_rename(self, manifest_bytes: bytes, sizes: Mapping[str, int]) -> None:
        self._add(self.manifest_name, manifest_bytes)
        self._check({**sizes, self.manifest_name: len(manifest_bytes)})
        self._may_clean = False
        try:
            self._backend.rename(self.folder, self._final)
        except (FileExistsError, FileNotFoundError, StorageError) as error:
            self._settle(manifest_bytes, error)
        else:
            # Some remote stores answer that they renamed when they did not.
            if self._backend.local_path is None:
                self._settle(manifest_bytes, None)

    def _publish_by_create(self, manifest_bytes: bytes, sizes: Mapping[str, int]) -> None:
        self._check(sizes)
        self._may_clean = False
        try:
            self._backend.create(f"{self._final}/{MANIFEST}", manifest_bytes)
        except (FileExistsError, StorageError) as error:
            self._settle(manifest_bytes, error)
        if self._is_uncontested() and claim_owner(self._backend, self._tmp) == self.id:
            return
        # A whole one must stay: a prune may have counted on it already.
        if self._shortfall(sizes):
            remove_unwhole(self._catalog, self.number)
        raise self._lost()

    def _check(self, sizes: Mapping[str, int]) -> None:
        shortfall = self._shortfall(sizes)
        if not self._is_uncontested():
            raise self._lost()
        if shortfall:
            raise StorageError(
                f"Nothing was published at {self._url}: {shortfall}. Check that every rank writes "
                "to the same store and that nothing else deletes there, and save again"
            )

    def _shortfall(self, sizes: Mapping[str, int]) -> str | None:
        found = {e.name: e.size for e in self._backend.list(self.folder, recursive=True)}
        for name, size in sizes.items():
            if name not in found:
                return f"the file {name} is missing"
            if found[name] != size:
                return f"the file {name} has {found[name]} bytes in the store, and not {size}"
        return None

    def _is_uncontested(self) -> bool:
        markers = self._catalog.markers(self.number)
        if ALIVE in markers:
            self._has_heartbeat = True
        return CLAIM in markers and not has_marker(markers)

    def _settle(self, manifest_bytes: bytes, error: OSError | None) -> None:
        """Return if the manifest in place is this one: then only the answer was lost."""
        unknown = isinstance(error, StorageError)
        # A rename on a disk that failed to sync can be read back, and yet be lost with the power.
        if not unknown or self._backend.local_path is None:
            try:
                found = self._backend.read(
                    f"{self._final}/{self.manifest_name}", 0, len(manifest_bytes) + 1
                )
            except FileNotFoundError:
                found = None
            except StorageError as failure:
                found, unknown, error = None, True, error or failure
            if found == manifest_bytes:
                return
        if unknown:
            raise StorageError(
                f"It is unknown whether {self._url} was committed. It is whole or absent; list "
                f"the run to see, or save again. The publish failed: {error}"
            ) from error
        # The store has refused for good, so the staged files can never be published.
        self._may_clean = self._backend.renames and error is not None
        if isinstance(error, FileNotFoundError):
            raise self._lost() from None
        raise StorageError(
            f"Nothing was published at {self._url}: something else stands there, or the store did "
            "not do as it said. Check that no other job writes to this run, and save again"
        ) from error

    def _lost(self) -> StorageError:
        return StorageError(
            f"The save of {self._url} lost its claim: gc took it for dead, or it was deleted. "
            "Save again. If this process stalls for long, raise claim_timeout"
        )

    def _add(self, name: str, data: bytes) -> None:
        try:
            self._backend.write(f"{self.folder}/{name}", data, parents=not self._backend.renames)
        except FileNotFoundError:
            raise self._lost() from None

    def _make_folder(self) -> None:
        root = self._backend.local_path
        if root is None:
            # A backend makes a folder only for a file, and this one is replaced before the publish.
            self._backend.write(f"{self.folder}/{MANIFEST}", b"")
            return
        try:
            (root / self.folder).mkdir()
        except FileNotFoundError:
            raise self._lost() from None
        except OSError as error:
            raise StorageError(
                error.errno, f"Cannot make {root / self.folder}: {error.strerror}. Check the disk"
            ) from error

    def _heartbeat(self) -> None:
        from ckptmgr_aio.cancel import CancelScope

        while not self._ended.wait(self._catalog.config.claim_timeout / _HEARTBEATS_PER_TIMEOUT):
            with self._heartbeat_lock:
                if self._ended.is_set():
                    return
                self._has_heartbeat = True
                try:
                    CancelScope(self._ended.is_set).run(
                        lambda: self._backend.write(f"{self._tmp}/{ALIVE}", b"", parents=False)
                    )
                except FileNotFoundError:
                    return
                except Exception as error:
                    logger.warning("Could not write the heartbeat of %s: %s", self._url, error)

    def _release(self) -> None:
        try:
            with self._heartbeat_lock:
                for name in (ALIVE, CLAIM) if self._has_heartbeat else (CLAIM,):
                    self._backend.remove(f"{self._tmp}/{name}")
            self._backend.remove_folder(self._tmp)
        except Exception as error:
            logger.warning("%s is committed, but its claim stays until gc: %s", self._url, error)
