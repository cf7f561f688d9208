"""The keys under which a 4-bit layer of bitsandbytes gives its scales. It does not load them."""

from collections.abc import Mapping
from typing import Any

#: In the key of a tensor that holds JSON. Its length depends on the weights.
PACKED = "weight.quant_state.bitsandbytes__"


def is_packed_state(key: Any) -> bool:
    return PACKED in str(key)


def load_quant_states(modules: Mapping[str, Any], state: Mapping[Any, Any]) -> None:
    """Give each 4-bit layer its scales from `state`. `modules` are by the prefix of their keys."""
    for prefix in {key.partition(PACKED)[0] for key in state if is_packed_state(key)}:
        layer = modules.get(prefix)
        weight = getattr(layer, "weight", None)
        if layer is None or weight is None or getattr(weight, "quant_state", None) is None:
            continue
        start = f"{prefix}weight."
        own = {key.removeprefix(start): v for key, v in state.items() if key.startswith(start)}
        weight.quant_state = layer.quant_state = weight.quant_state.from_dict(own, weight.device)
