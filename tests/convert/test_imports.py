"""The converters under their two public import paths."""

import pytest

import ckptmgr
from ckptmgr import convert


@pytest.mark.parametrize("name", ["copy_checkpoints", "export_checkpoint", "import_checkpoint"])
def test_a_converter_is_the_same_function_in_both_packages(name):
    assert getattr(convert, name) is getattr(ckptmgr, name)
    assert getattr(convert, name).__name__ == name
