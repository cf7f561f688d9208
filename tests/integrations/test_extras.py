import importlib
import sys

import pytest


@pytest.mark.parametrize("extra", ["lightning", "torchtitan", "transformers"])
def test_a_missing_framework_names_its_extra(monkeypatch, extra):
    monkeypatch.delitem(sys.modules, f"ckptmgr.integrations.{extra}", raising=False)
    for name in [extra, *(name for name in sys.modules if name.startswith(f"{extra}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ImportError, match=rf'pip install ".\[{extra}\]"'):
        importlib.import_module(f"ckptmgr.integrations.{extra}")
