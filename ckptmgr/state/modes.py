"""Runs the user's code in the modes in which the user called us, and not in those of our walks.

The walks turn off gradients and the garbage collector. A loader's worker that is forked meanwhile
would keep both off for the rest of the run.
"""

import copy
import gc
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch

T = TypeVar("T")
_DICTS = (dict, OrderedDict, defaultdict)


class _Modes(NamedTuple):
    grad: bool
    inference: bool


_callers: ContextVar[_Modes | None] = ContextVar("ckptmgr_callers_modes", default=None)
#: The collector's switch belongs to the process, so only the thread that paused it may touch it.
has_paused_gc = ContextVar("ckptmgr_has_paused_gc", default=False)


def _present() -> _Modes:
    return _Modes(torch.is_grad_enabled(), torch.is_inference_mode_enabled())


@contextmanager
def remember_modes() -> Iterator[None]:
    """Take the present modes for the caller's. Enter this before changing any."""
    token = _callers.set(_present())
    try:
        yield
    finally:
        _callers.reset(token)


def as_caller(function: Callable[..., T], *args: Any, inference: bool | None = None) -> T:
    """Call the user's `function` in the caller's modes. `inference` overrides that one mode.

    A function that autograd stops, because it writes to a parameter, is called again under
    `no_grad`: programs written for the first release count on that.
    """
    modes = _callers.get() or _present()
    inference = modes.inference if inference is None else inference
    resumes_collection = has_paused_gc.get() and not gc.isenabled()
    try:
        if resumes_collection:
            gc.enable()
        with torch.inference_mode(inference), torch.set_grad_enabled(modes.grad and not inference):
            spare = [_copy_dicts(arg) for arg in args]  # the first call may pop keys
            try:
                return function(*args)
            except RuntimeError as error:
                if not (torch.is_grad_enabled() and "requires grad" in str(error)):
                    raise
            with torch.no_grad():
                return function(*spare)
    finally:
        if resumes_collection:
            gc.disable()


def _copy_dicts(value: Any) -> Any:
    if type(value) not in _DICTS:
        return value
    copied = copy.copy(value)
    for key, item in value.items():
        if type(item) in _DICTS:
            copied[key] = _copy_dicts(item)
    return copied
