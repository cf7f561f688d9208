import errno
import os
from collections import defaultdict

import pytest

from ckptmgr_aio import AioHandle, native
from tests.support.aio import BLOCK, NOISE, placed

DATA = NOISE[: 12 * BLOCK]

pytestmark = [
    pytest.mark.parametrize("engine", ["native"], indirect=True),
    pytest.mark.usefixtures("engine", "direct"),
]


@pytest.fixture
def submissions(monkeypatch):
    """For each io_submit: the requests in flight before it, and its own. Reaping is minimal."""
    calls, flying = [], defaultdict(int)
    submit, reap = native.Context.submit, native.Context.reap

    def counting_submit(self, fd, write, requests):
        calls.append((flying[self], requests))
        flying[self] += len(requests)
        return submit(self, fd, write, requests)

    def counting_reap(self, at_least, at_most):
        events = reap(self, at_least, at_least)
        flying[self] -= len(events)
        return events

    monkeypatch.setattr(native.Context, "submit", counting_submit)
    monkeypatch.setattr(native.Context, "reap", counting_reap)
    return calls


@pytest.mark.parametrize(
    ("single", "overlap", "expected"),
    [
        (False, True, [(0, 4)] + [(3, 1)] * 8),
        (False, False, [(0, 4)] * 3),
        (True, True, [(0, 1), (1, 1), (2, 1)] + [(3, 1)] * 9),
        (True, False, [(0, 1), (1, 1), (2, 1), (3, 1)] * 3),
    ],
)
def test_each_knob_shapes_the_queue(tmp_path, submissions, single, overlap, expected):
    AioHandle(BLOCK, 4, single, overlap, engine="native").pwrite(placed(DATA), tmp_path / "file")
    assert [(before, len(requests)) for before, requests in submissions] == expected
    assert {length for _, requests in submissions for _, length, _ in requests} == {BLOCK}
    assert (tmp_path / "file").read_bytes() == DATA


def test_parallelism_gives_each_thread_an_equal_share(tmp_path, submissions):
    with AioHandle(BLOCK, 12, intra_op_parallelism=3, engine="native") as handle:
        handle.pwrite(placed(DATA), tmp_path / "file")
    assert [len(requests) for _, requests in submissions] == [4, 4, 4]


def test_ctrl_c_waits_until_the_kernel_is_done_with_the_buffer(tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "file").write_bytes(NOISE)
    handle, target = AioHandle(len(NOISE) // 4, 4, engine="native"), placed(bytes(len(NOISE)))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(native.Context, "reap", interrupt)
        handle.pread(target, tmp_path / "file")
    assert target[-1] == NOISE[-1] and bytes(target) == NOISE
    assert handle.pwrite(target, tmp_path / "next", validate=True) == len(NOISE)


def test_a_request_that_completes_with_an_error_raises_it(tmp_path, monkeypatch):
    reap = native.Context.reap
    monkeypatch.setattr(
        native.Context, "reap", lambda *args: [(at, -errno.EIO) for at, _ in reap(*args)]
    )
    with pytest.raises(OSError) as caught:
        AioHandle(BLOCK, engine="native").pwrite(placed(DATA), tmp_path / "file")
    assert (caught.value.errno, caught.value.filename) == (errno.EIO, str(tmp_path / "file"))


def test_when_the_kernel_refuses_auto_falls_back_and_native_says_so(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    earlier = AioHandle(BLOCK)
    assert earlier.engine == "native"
    monkeypatch.setattr(native._contexts, "idle", defaultdict(list))
    monkeypatch.setattr(native, "_syscall", refuse)
    assert AioHandle(BLOCK).engine == "threads"
    with pytest.raises(OSError, match="use engine 'auto'"):
        AioHandle(engine="native")
    assert earlier.pwrite(placed(DATA), tmp_path / "file", validate=True) == len(DATA)
