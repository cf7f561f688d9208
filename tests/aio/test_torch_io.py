import errno
import io
import os
import pickle
import stat

import pytest
import torch

from ckptmgr_aio import FastFileWriterConfig, fast_writer, load, save
from tests.support.aio import BLOCK, fail_transfers, open_descriptors, record_syncs

STATE = {"weight": torch.rand(500, 500), "small": torch.arange(5), "step": 3}
SMALL = FastFileWriterConfig(buffer_size=2 * BLOCK)
both_forms = pytest.mark.parametrize("zipped", [True, False])


@pytest.fixture
def path(tmp_path):
    (tmp_path / "state.pt").write_bytes(b"old")
    return tmp_path / "state.pt"


def assert_untouched(path):
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


@both_forms
def test_files_are_interchangeable_with_torchs(path, zipped):
    for write, read in [(save, load), (save, torch.load), (torch.save, load)]:
        write(STATE, path, _use_new_zipfile_serialization=zipped)
        torch.testing.assert_close(read(path), STATE, rtol=0, atol=0)


def test_the_file_is_synced_before_the_rename_and_the_folder_after(path, monkeypatch):
    events = record_syncs(monkeypatch)
    save(STATE, path)
    assert (events[0], *events[-2:]) == (path.stat().st_ino, "replace", path.parent.stat().st_ino)


@both_forms
def test_a_full_disk_is_named_and_keeps_the_old_file(path, monkeypatch, zipped):
    before = open_descriptors()
    fail_transfers(monkeypatch, errno.ENOSPC, from_offset=2 * BLOCK)
    with pytest.raises(OSError) as caught:
        save(STATE, path, config=SMALL, _use_new_zipfile_serialization=zipped)
    assert (caught.value.errno, caught.value.filename) == (errno.ENOSPC, str(path))
    assert_untouched(path)
    assert open_descriptors() == before


@both_forms
def test_ctrl_c_stays_ctrl_c_and_keeps_the_old_file(path, monkeypatch, zipped):
    def interrupt(self):
        raise KeyboardInterrupt

    monkeypatch.setattr(fast_writer.FastFileWriter, "_drain_block", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(STATE, path, config=SMALL, _use_new_zipfile_serialization=zipped)
    assert_untouched(path)


def test_an_object_that_cannot_be_pickled_keeps_the_old_file(path):
    with pytest.raises(TypeError, match="pickle"):
        save([STATE, (n for n in ())], path)
    assert_untouched(path)


def test_a_link_and_the_mode_survive(path):
    path.chmod(0o600)
    link = path.with_name("link")
    link.symlink_to(path)
    save(1, link)
    assert link.is_symlink()
    assert (load(path), stat.S_IMODE(path.stat().st_mode)) == (1, 0o600)


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with open(os.open(tmp_path / "pipe", os.O_RDWR), "rb", buffering=0) as pipe:
        save([1, 2], tmp_path / "pipe")
        assert (tmp_path / "pipe").is_fifo()
        assert load(io.BytesIO(pipe.read(65536))) == [1, 2]


def test_load_takes_torchs_options_and_is_as_safe_by_default(path):
    save({"weight": STATE["weight"]}, path)
    assert load(path, "meta")["weight"].is_meta
    assert torch.equal(load(path, mmap=True)["weight"], STATE["weight"])
    save(io.BytesIO(b"x"), path)
    with pytest.raises(pickle.UnpicklingError):
        load(path)
    assert load(path, weights_only=False).read() == b"x"


def test_parallel_writers_each_save_a_part_and_load_joins_them(tmp_path):
    paths = [tmp_path / f"state.pt.{rank}" for rank in range(3)]
    for rank, path in enumerate(paths):
        save(STATE, path, config=FastFileWriterConfig(num_parallel_writers=3, writer_rank=rank))
    torch.testing.assert_close(load(paths), STATE, rtol=0, atol=0)


def test_an_archive_that_ctrl_c_left_open_can_still_end_itself(path, monkeypatch):
    files = []

    def interrupted_save(obj, file):
        files.append(file)
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", interrupted_save)
    with pytest.raises(KeyboardInterrupt):
        save(STATE, path)
    assert files[0].write(b"end") == 3
    assert_untouched(path)
