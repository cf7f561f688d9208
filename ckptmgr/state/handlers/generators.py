"""Random generators: the states of single ones, and of the global ones."""

import copy
import logging
import random
from typing import Any

import numpy as np
import torch

logger = logging.getLogger(__name__)

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def generator_kind(generator: Any) -> str:
    """The name of a generator's kind in a tree."""
    if isinstance(generator, torch.Generator):
        return f"torch:{generator.device.type}"
    if isinstance(generator, random.Random):
        return "python"
    if isinstance(generator, np.random.RandomState):
        return "numpy_legacy"
    return "numpy" if isinstance(generator, np.random.Generator) else "numpy_bits"


def get_state(generator: Any) -> Any:
    """The state, as the generator's own library gives it."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return getattr(generator, "bit_generator", generator).state


def set_state(generator: Any, state: Any) -> None:
    """The inverse of `get_state`."""
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif isinstance(generator, torch.Generator | np.random.RandomState):
        generator.set_state(state)
    else:
        getattr(generator, "bit_generator", generator).state = state


def pack(kind: str, state: Any) -> Any:
    """A state in the compact form in which a tree holds it."""
    if kind == "python":
        return state[0], np.array(state[1], "<u4"), state[2]
    return state.numpy().tobytes() if kind.startswith("torch:") else state


def unpack(kind: str, packed: Any) -> Any:
    """The inverse of `pack`."""
    if kind == "python":
        return packed[0], tuple(packed[1].tolist()), packed[2]
    if kind.startswith("torch:"):
        return torch.from_numpy(np.frombuffer(packed, np.uint8).copy())
    if kind not in ("numpy", "numpy_bits", "numpy_legacy"):
        raise ValueError("unknown kind of generator")
    # NumPy takes these positions on trust, and reads memory by them.
    if not 0 <= packed["state"].get("pos", 0) <= 624 or not 0 <= packed.get("buffer_pos", 0) <= 4:
        raise ValueError("a generator's position lies outside its state")
    return packed


def spare(generator: Any) -> Any:
    """Another generator that takes the same states."""
    if isinstance(generator, torch.Generator):
        return torch.Generator(generator.device)
    return random.Random(0) if isinstance(generator, random.Random) else copy.deepcopy(generator)


def new_generator(kind: str, state: Any) -> Any:
    """A generator in that state. Raises what its library raises for a bad state."""
    generator: Any
    if kind == "python":
        generator = random.Random(0)
    elif kind.startswith("torch:"):
        generator = torch.Generator(kind.removeprefix("torch:"))
    elif state["bit_generator"] not in _BIT_GENERATORS:
        raise ValueError("unknown bit generator")
    else:
        generator = getattr(np.random, state["bit_generator"])(0)
        if kind != "numpy_bits":
            generator = (np.random.Generator if kind == "numpy" else np.random.RandomState)(
                generator
            )
    set_state(generator, state)
    return generator


def _accelerators() -> dict[str, Any]:
    names = ("cuda", "xpu", "mps", torch._C._get_privateuse1_backend_name())
    modules = {name: getattr(torch, name, None) for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "get_rng_state")}


def global_states() -> dict[str, Any]:
    """The packed states of the global generators. Wakes no accelerator that is not in use."""
    states = {
        "python": pack("python", random.getstate()),
        "numpy": np.random.get_state(legacy=False),
        "torch": pack("torch:cpu", torch.get_rng_state()),
    }
    for name, module in _accelerators().items():
        if getattr(module, "is_initialized", module.is_available)():
            devices = [torch.device(name, index) for index in range(module.device_count())]
            states[name] = {
                "current": getattr(module, "current_device", int)(),
                "states": [pack("torch:", module.get_rng_state(device)) for device in devices],
            }
    return states


def unpack_globals(packed: dict[str, Any]) -> dict[str, Any]:
    """The states as their libraries take them, those of the CPU tried on spare generators."""
    kinds = {"python": "python", "numpy": "numpy_legacy", "torch": "torch:cpu"}
    states = {name: unpack(kind, packed[name]) for name, kind in kinds.items()}
    for name, kind in kinds.items():
        new_generator(kind, states[name])
    for name in packed.keys() - kinds.keys():
        each = [unpack("torch:", state) for state in packed[name]["states"]]
        states[name] = {"current": range(len(each)).index(packed[name]["current"]), "states": each}
    return states


def set_global_states(states: dict[str, Any]) -> None:
    """Set the global generators from what `unpack_globals` gave."""
    for name in states.keys() - {"python", "numpy", "torch"}:
        _set_accelerator(name, **states[name])
    random.setstate(states["python"])
    np.random.set_state(states["numpy"])
    torch.set_rng_state(states["torch"])


def _set_accelerator(name: str, current: int, states: list[torch.Tensor]) -> None:
    module = _accelerators().get(name)
    if module is None or not module.is_available():
        logger.warning("RNGState was saved with %r, which is not here: that part is left out", name)
        return
    if hasattr(module, "init"):
        module.init()  # else a seed that waits for the first use would come after this
    by_device = dict(enumerate(states[: module.device_count()]))
    # The rank may have another device of the machine than it had.
    by_device[getattr(module, "current_device", int)()] = states[current]
    for index, state in by_device.items():
        module.set_rng_state(state, torch.device(name, index))
