"""The weights that `save_pretrained` writes under other keys than the module has.

Transformers saves many models in the layout of their first release: Mixtral's experts one by one,
for instance. Only `from_pretrained` undoes that. The Trainer's own resume warns of missing keys,
and trains on with those weights as they were initialised.
"""

import copy
import json
import logging
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from ckptmgr.errors import StateMismatchError

logger = logging.getLogger("ckptmgr.integrations.transformers")


def load_renamed(model: Any, folder: Path) -> None:
    """After the Trainer has loaded `folder` into `model`, load the weights that it passed over."""
    if not isinstance(model, PreTrainedModel):
        return
    saved, live = _keys_in(folder), model.state_dict(keep_vars=True)
    loaded = {id(live[key]) for key in saved & live.keys()}  # A tied weight is saved once.
    left = {k: v for k, v in live.items() if torch.is_tensor(v) and id(v) not in loaded}
    if not left or saved <= live.keys():
        return
    dtypes = {value.dtype for value in left.values() if value.is_floating_point()}
    cls: Any = type(model)  # Its annotation leaves `output_loading_info` out.
    try:
        with torch.random.fork_rng(devices=[]):
            converted, report = cls.from_pretrained(
                folder,
                config=copy.deepcopy(model.config),
                dtype=dtypes.pop() if len(dtypes) == 1 else torch.float32,
                output_loading_info=True,
            )
    except Exception as error:  # A model's own constructor may raise anything.
        raise StateMismatchError(
            f"The checkpoint lacks the model's {min(left)!r} and has other keys, and "
            f"{type(model).__name__}.from_pretrained cannot convert them: {error}. Build the model "
            "as it was at the save."
        ) from error
    found = left.keys() - set(report["missing_keys"])
    state = {key: value for key, value in converted.state_dict().items() if key in found}
    model.load_state_dict(state, strict=False)
    if state:
        logger.warning(
            "%d of the %d weights that the Trainer calls missing were saved under other keys, and "
            "have now been loaded.",
            *(len(state), len(left)),
        )


def _keys_in(folder: Path) -> set[str]:
    if (folder / SAFE_WEIGHTS_NAME).is_file():
        with safe_open(folder / SAFE_WEIGHTS_NAME, "pt") as file:
            return set(file.keys())
    if (folder / SAFE_WEIGHTS_INDEX_NAME).is_file():
        return set(json.loads((folder / SAFE_WEIGHTS_INDEX_NAME).read_bytes())["weight_map"])
    return set()
