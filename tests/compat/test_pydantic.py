"""The names of pydantic that ckptmgr/_compat/pydantic.py relies on."""

import pytest

from ckptmgr._compat import pydantic as compat

pydantic = pytest.importorskip("pydantic")


def test_private_attributes_are_in_pydantic_private_and_in_the_pickled_state():
    class Model(pydantic.BaseModel):
        _seen: int = 0

    model, other = Model(), Model()
    other._seen = 1
    compat.overwrite(model, other)
    assert compat.is_model(Model) and compat.private_attributes(model) == {"_seen": 1}
