"""The private attributes of pydantic's models. This never imports pydantic."""

import sys
from typing import Any

from ckptmgr._compat.torch import private

#: Of a model: the values of its private attributes, by name, or None if its class has none.
private_attributes = private("__pydantic_private__", "pydantic")


def is_model(cls: type) -> bool:
    """Whether `cls` is a model of pydantic 2."""
    base = getattr(sys.modules.get("pydantic.main"), "BaseModel", ())
    return issubclass(cls, base) and hasattr(cls, "model_construct")


def overwrite(model: Any, other: Any) -> None:
    """Give `model` all that `other` holds, with no validation."""
    model.__setstate__(other.__getstate__())
