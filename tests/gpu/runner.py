"""Runs the scenarios, and then again with each of the library's waits left out in turn."""

import inspect
import tempfile
import traceback
from pathlib import Path
from unittest import mock

from ckptmgr.pipeline.save.overlap import StepGuard
from ckptmgr_aio import device as copies
from tests.gpu import devices
from tests.gpu.scenarios import SCENARIOS
from tests.support import cuda_simulator as simulator

ROOT = Path(copies.__file__).parents[1]
PACKAGES = (ROOT / "ckptmgr", ROOT / "ckptmgr_aio")
STEP_HOOK = ("the hook before optimizer.step",)


def run(folder):
    """Each scenario's failure or None, and for each wait the scenario that fails without it."""
    devices.prepare()
    failures, reached = {}, {}
    for name in SCENARIOS:

        def note(device, name=name):
            reached.setdefault(_site(device), {})[name] = None
            return True

        with mock.patch.object(simulator.hooks, "keeps_wait", note):
            failures[name] = _failure(name, folder)
    reached.pop((), None)
    for names in reached.values():  # It counts the waits, and so would miss even a needless one.
        names.pop("many_tensors_cost_one_wait_and_no_new_stream", None)
    if devices.REAL or any(failures.values()):
        return failures, {}
    caught = {}
    for site, names in reached.items():
        with mock.patch.object(simulator.hooks, "keeps_wait", lambda d, s=site: _site(d) != s):
            caught[site] = _first_to_fail(names, folder)
    with mock.patch.object(StepGuard, "_before_step", lambda *_: None):
        caught[STEP_HOOK] = _first_to_fail(["an_overlapped_save_holds_back_the_next_step"], folder)
    return failures, caught


def _site(device):
    """The lines that lead to a wait, up to the first outside `device.py`. Empty for a test's own.

    So one line counts as a wait of its own for each caller. MPS has a single queue, which makes its
    wait needless for some callers: there the line counts once.
    """
    lines = []
    for frame, line in traceback.walk_stack(inspect.currentframe()):
        path = frame.f_code.co_filename
        if any(path.startswith(f"{package}/") for package in PACKAGES):
            lines.append(f"{Path(path).relative_to(ROOT)}:{line}")
            if path != copies.__file__ or device.type != "cuda":
                break
    return tuple(lines)


def _first_to_fail(names, folder):
    return next((name for name in names if _failure(name, folder)), None)


def _failure(name, folder):
    try:
        SCENARIOS[name](Path(tempfile.mkdtemp(dir=folder)))
    except BaseException:  # That of `pytest.raises` is no Exception.
        return traceback.format_exc()
    finally:
        simulator.finish()
    return None
