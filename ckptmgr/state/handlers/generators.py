"""Random generators, and the global ones that `RNGState` stands for."""

import copy
import logging
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from ckptmgr._compat import torch as compat
from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.load.decode import needs_bytes
from ckptmgr.state.wrappers import RNGState

logger = logging.getLogger(__name__)

_BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
_NUMPY = (np.random.Generator, np.random.RandomState, np.random.BitGenerator)
_GENERATORS = (torch.Generator, random.Random, *_NUMPY)


@register
class GeneratorHandler(Handler):
    family = "object"
    description = "a random generator"
    tags = ("generator",)
    priority = 10

    def claims(self, value: Any) -> bool:
        return isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        kind = generator_kind(value)
        return ["generator", kind, encoder.key(pack(kind, get_state(value)), path)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        state = _inline(decoder, node[2], path, partial(unpack, node[1]))
        if not isinstance(decoder, RestorePlan):
            return state
        if not node[1].startswith("torch:") or node[1] == "torch:cpu":
            with decoder.parsing(path):
                return new_generator(node[1], state)
        try:
            return new_generator(node[1], state)
        except Exception as error:
            # This machine is at fault, and not the checkpoint: an older one would do no better.
            raise UnsupportedTypeError(
                f"{decoder.where(path)} is a generator of the device "
                f"{node[1].removeprefix('torch:')[:50]!r}, which cannot be made here. Resume on a "
                "machine with that device, or leave its object out. load() gives its state."
            ) from error

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        kind = generator_kind(live)
        if tree.tag_of(node) != "generator" or node[1] != kind:
            raise plan.mismatch(path, f"is not the state of a generator of the kind {kind!r}")
        state = _inline(plan, node[2], path, partial(unpack, kind))
        try:
            set_state(spare(live), state)  # a trial, so that a misfit raises before any change
        except Exception as error:
            raise plan.mismatch(path, f"does not fit this generator ({error})") from None
        self.assign(plan, state, path, live)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        plan.last_actions.append(partial(set_state, live, state))


@register
class RNGStateHandler(Handler):
    family = "object"
    description = "RNGState"
    tags = ("rng",)
    types = (RNGState,)
    is_per_rank = True

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        entries: dict[str, Node] = {}
        encoder.last_actions.append(
            lambda: entries.update(encoder.entries(global_states(), "RNGState"))
        )
        return ["rng", entries]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if isinstance(decoder, RestorePlan):
            return decoder.value(node, path, RNGState())
        return _inline(decoder, ["dict", node[1]], path, unpack_globals)

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        if tree.tag_of(node) != "rng":
            raise plan.mismatch(path, f"was not saved from {self.description}")
        self.assign(plan, _inline(plan, ["dict", node[1]], path, unpack_globals), path, live)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        plan.last_actions.append(partial(set_global_states, state))


def _inline(decoder: Decoder, node: Node, path: str, convert: Callable[[Any], Any]) -> Any:
    """Decode and convert a packed state, which may not refer to a tensor."""
    if needs_bytes(node):
        raise tree.malformed(decoder.where(path), "a generator's state is not in the tree")
    packed = decoder.value(node, path)
    with decoder.parsing(path):
        return convert(packed)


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
    # NumPy indexes memory with these positions, and does not check them.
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
            cls = np.random.Generator if kind == "numpy" else np.random.RandomState
            generator = cls(generator)
    set_state(generator, state)
    return generator


def _accelerators() -> dict[str, Any]:
    names = ("cuda", "xpu", "mps", compat.custom_backend_name())
    modules = {name: getattr(torch, name, None) for name in names}
    return {name: module for name, module in modules.items() if hasattr(module, "get_rng_state")}


def global_states() -> dict[str, Any]:
    """The packed states of the global generators. Initializes no accelerator."""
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
    """Unpack the global states, and check those of the CPU on new generators."""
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
        logger.warning("RNGState was saved with %r, which is not available: skipping it", name)
        return
    if hasattr(module, "init"):
        module.init()  # else a pending lazy seed would overwrite this state
    by_device = dict(enumerate(states[: module.device_count()]))
    # The rank may run on another device of the machine than at the save.
    by_device[getattr(module, "current_device", int)()] = states[current]
    for index, state in by_device.items():
        module.set_rng_state(state, torch.device(name, index))
