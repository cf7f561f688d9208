import pytest

from ckptmgr_aio import system
from ckptmgr_aio.buffers import PAGE, address_of, aligned_buffer, copy_bytes
from ckptmgr_aio.sizes import format_size, parse_size
from tests.support.aio import NOISE, succeeds_in_fork


@pytest.mark.parametrize("size", [0, 1, PAGE + 1, (2 << 20) + 5])
def test_a_buffer_is_aligned_zeroed_and_writable(size):
    view = aligned_buffer(size)
    assert address_of(view) % PAGE == 0
    assert bytes(view) == bytes(size)
    assert not view.readonly


def test_a_read_only_slice_has_an_address():
    view = aligned_buffer(100)
    assert address_of(view.toreadonly()[7:]) == address_of(view) + 7


def test_a_forked_child_does_not_write_into_its_parents_buffer():
    view = aligned_buffer(PAGE)
    assert succeeds_in_fork(lambda: view.__setitem__(0, 1))
    assert view[0] == 0


def test_a_copy_refuses_a_short_or_read_only_target():
    with pytest.raises(ValueError):
        copy_bytes(aligned_buffer(len(NOISE) - 1), memoryview(NOISE))
    with pytest.raises(TypeError):
        copy_bytes(memoryview(bytes(len(NOISE))), memoryview(NOISE))


def test_the_probe_agrees_with_the_kernel_and_leaves_nothing(tmp_path, direct):
    probed = system.probed_alignment(str(tmp_path))
    assert not list(tmp_path.iterdir())
    with open(tmp_path / "file", "wb") as file:
        reported = system.reported_alignment(file.fileno())
    if not reported:
        pytest.skip("this kernel does not report an alignment")
    assert probed == reported


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("4096", 4096),
        ("64e6", 64_000_000),
        ("64MiB", 64 << 20),
        (" 64 mib ", 64 << 20),
        ("64MB", 64_000_000),
        ("64M", 64 << 20),
        ("1.5Gi", 3 << 29),
        ("1_000 bytes", 1000),
    ],
)
def test_sizes_are_read_as_people_write_them(text, size):
    assert parse_size(text) == size
    assert parse_size(format_size(size)) == size


@pytest.mark.parametrize("text", ["", "MiB", "-1", "1.5", "1,5GB", "64 MiBs", "nan"])
def test_what_is_no_size_is_refused(text):
    with pytest.raises(ValueError, match="is not"):
        parse_size(text)
