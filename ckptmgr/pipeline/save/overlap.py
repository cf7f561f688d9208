"""Guards the tensors that an overlapped save copies while the training goes on."""

import threading
from collections.abc import Callable, Sequence

import torch

from ckptmgr._compat import torch as compat
from ckptmgr.errors import StateMismatchError
from ckptmgr.state.records import LocalTensor
from ckptmgr_aio.device import copies_in_background
from ckptmgr_aio.locks import ReleaseOnError

# An operation moves a version counter when it ends, so one that ran into the copy shows only
# somewhat after it.
_GRACE_SECONDS = 0.25


class StepGuard:
    """Holds `step` of the optimizers until their tensors are copied, and watches those tensors."""

    def __init__(
        self, optimizers: Sequence[torch.optim.Optimizer], tensors: Sequence[LocalTensor]
    ) -> None:
        owned = {id(p) for o in optimizers for group in o.param_groups for p in group["params"]}
        owned.update(
            id(value)
            for optimizer in optimizers
            for state in optimizer.state.values()
            if isinstance(state, dict)
            for value in state.values()
        )
        watched = {i: t for i, t in enumerate(tensors) if id(t.live) in owned}
        #: The positions of the tensors whose copy can wait.
        self.deferred = {i for i, t in watched.items() if _can_wait(t)}
        self._versions = [(watched[i], _version(watched[i])) for i in self.deferred]
        self._optimizers = optimizers
        self._hooks: list[torch.utils.hooks.RemovableHandle] = []
        self._copied = threading.Event()
        self._lock = threading.RLock()
        self._changed: list[str] = []

    def install(self) -> None:
        """From now on `step` waits, until `copy` or `release` is called."""
        self._hooks = [o.register_step_pre_hook(self._before_step) for o in self._optimizers]

    def copy(self, copy: Callable[[], None]) -> None:
        """Run the copy, and then let `step` through."""
        try:
            copy()
        finally:
            self.release()
        if not self.deferred:
            return
        timer = threading.Timer(_GRACE_SECONDS, self._judge)
        timer.daemon = True
        try:
            timer.start()
        except RuntimeError:  # The interpreter is exiting, so the training has ended.
            self._judge()

    def release(self) -> None:
        self._copied.set()

    def check(self) -> None:
        """Raise if a tensor was seen to change before its copy was done."""
        self._judge()
        if self._changed:
            raise StateMismatchError(
                f"{self._changed[0]!r} changed while an overlapped save was copying it, so nothing "
                "was committed. With overlap=True, only optimizer.step may change parameters and "
                "optimizer state until the next step. Save with overlap=False."
            )

    def remove(self) -> None:
        """Take the hooks off. Only on the training's thread: `step` may be iterating over them."""
        for hook in self._hooks:
            hook.remove()

    def _before_step(self, *_: object) -> None:
        self._copied.wait()
        self._judge()

    def _judge(self) -> None:
        with ReleaseOnError(self._lock), self._lock:
            versions, self._versions = self._versions, []
            self._changed += [t.name for t, version in versions if _version(t) != version]


def _can_wait(tensor: LocalTensor) -> bool:
    if tensor.live.is_inference():  # It has no version counter.
        return False
    return not tensor.blocks or copies_in_background(tensor.blocks[0][1].device)


def _version(tensor: LocalTensor) -> int:
    """A DTensor counts its changes apart from those made through its local part."""
    version: int = compat.version(tensor.live)
    if tensor.blocks and (local := tensor.blocks[0][1]) is not tensor.live:
        version += 0 if local.is_inference() else compat.version(local)
    return version
