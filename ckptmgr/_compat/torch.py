"""torch's private names. Importing this module does not import torch."""

import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from operator import attrgetter
from typing import Any

from ckptmgr.errors import ConfigError


def private(name: str, library: str = "torch") -> Callable[[Any], Any]:
    """A getter for an attribute that has no substitute, which says so if the attribute is gone."""
    get = attrgetter(name)

    def getter(owner: Any) -> Any:
        try:
            return get(owner)
        except AttributeError as error:
            raise ConfigError(
                f"ckptmgr needs {name!r}, which a {type(owner).__name__} lacks in this version of "
                f"{library}. Upgrade ckptmgr, or install an earlier {library}."
            ) from error

    return getter


#: Of `torch.distributed`: the function that returns the default group's store.
store_getter = private("distributed_c10d._get_default_store")
#: Of a tensor: the counter of its in-place changes.
version = private("_version")
#: Of a COO tensor: the methods that give its parts even if it is not coalesced.
coo_indices, coo_values = private("_indices"), private("_values")
#: Of a module: its own, by name. The public iterators are slower, and skip tied ones.
submodules, parameters, buffers = map(private, ("_modules", "_parameters", "_buffers"))
#: Of `torch`: the functions that make a quantized tensor without rounding any value.
empty_quantized = private("_empty_affine_quantized")
empty_per_channel_quantized = private("_empty_per_channel_affine_quantized")
zero_overlaps_with_ddp = private("_overlap_with_ddp")

METADATA = "_metadata"
EXTRA_STATE = "_extra_state"
STRIDED_SHARD = "_StridedShard"
COMPILED_ATTRIBUTE = "_orig_mod"
FSDP1_ATTRIBUTE = "_fsdp_wrapped_module"
#: These wrappers take their attribute out of a state dict's keys, but not out of its metadata.
HIDDEN_IN_KEYS = ("_checkpoint_wrapped_module", FSDP1_ATTRIBUTE)
_ACTIVATIONS = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
#: Each wrapper's package and class, and the attribute in which it keeps its module.
WRAPPERS = (
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch.nn.parallel", "DataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", COMPILED_ATTRIBUTE),
    (_ACTIVATIONS, "ActivationWrapper", HIDDEN_IN_KEYS[0]),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", FSDP1_ATTRIBUTE),
)
_SAVES, _LOADS = ("state_dict", "_save_to_state_dict"), ("_load_from_state_dict",)
_METHODS = (*_SAVES, *_LOADS, "load_state_dict", "get_extra_state", "set_extra_state")


def metadata(state_dict: Any) -> Any:
    """The versions of the modules in a state dict, or None."""
    return getattr(state_dict, METADATA, None)


def set_metadata(state_dict: Any, value: Any) -> None:
    """The inverse of `metadata`."""
    setattr(state_dict, METADATA, value)


def is_extra_state(key: Any) -> bool:
    """Whether a state dict's key holds what `get_extra_state` returned, which may be anything."""
    return str(key).rpartition(".")[2] == EXTRA_STATE


def wrapped_attribute(cls: type) -> str | None:
    """The attribute in which a wrapper of this class keeps its module. None for other classes."""
    for package, name, attribute in WRAPPERS:
        if issubclass(cls, getattr(sys.modules.get(package), name, ())):
            return attribute
    return None


def _overrides(cls: type, methods: Iterable[str]) -> bool:
    base = sys.modules["torch"].nn.Module
    return any(getattr(cls, name, None) is not getattr(base, name, None) for name in methods)


def customizes_save(module: Any) -> bool:
    """Whether a module may add keys of its own to its state dict."""
    return _overrides(type(module), _SAVES)


def customizes_load(module: Any) -> bool:
    """Whether a module may rename or reshape what it is given for its own tensors."""
    return _overrides(type(module), _LOADS) or bool(
        getattr(module, "_load_state_dict_pre_hooks", 1)
    )


def only_copies(modules: Sequence[Any]) -> bool:
    """Whether loading these modules, the root first, only copies tensors. False if unknown."""
    if not vars(modules[0]).keys().isdisjoint(_METHODS):
        return False
    return not any(_overrides(cls, _METHODS) for cls in set(map(type, modules))) and not any(
        getattr(module, "_load_state_dict_pre_hooks", True)
        or getattr(module, "_load_state_dict_post_hooks", True)
        or getattr(module, "_state_dict_hooks", True)
        for module in modules
    )


def is_initialized(module: Any) -> bool:
    """Whether `Module.__init__` has run on a module."""
    return "_parameters" in vars(module) and "_buffers" in vars(module)


def ignored_by_ddp(module: Any) -> Collection[str]:
    """The keys of the parameters and buffers that DDP was told not to keep in step."""
    return set(vars(module).get("_ddp_params_and_buffers_to_ignore", ()))


def gathers_on_rank_0(module: Any) -> bool:
    """Whether this is an FSDP1 module that gives its state dict on rank 0 only."""
    return getattr(vars(module).get("_state_dict_config"), "rank0_only", False)


def has_flat_parameters(groups: Iterable[Iterable[Any]]) -> bool:
    """Whether FSDP1 has flattened any of these parameters, which loses their full shape."""
    return any(hasattr(p, "_fsdp_flattened") for group in groups for p in group)


def runs_step_hooks(optimizer: Any) -> bool:
    """False for a wrapper that subclasses `Optimizer` and never calls its constructor."""
    return "_optimizer_step_pre_hooks" in vars(optimizer)


def wrapped_optimizer(wrapper: Any) -> Any:
    """The optimizer within one of Accelerate's or Lightning's wrappers, or None."""
    return vars(wrapper).get("optimizer", vars(wrapper).get("_optimizer"))


def has_optimizer_load_hooks(optimizer: Any) -> bool:
    """True if unknown, so that the caller falls back to `load_state_dict`."""
    names = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")
    return any(getattr(optimizer, name, True) for name in names)


def local_tensor(dtensor: Any) -> Any:
    """As `to_local`, but with no autograd node, and once a pending collective has ended."""
    local = dtensor._local_tensor if hasattr(dtensor, "_local_tensor") else dtensor.to_local()
    return local.wait() if type(local).__name__ == "AsyncCollectiveTensor" else local


def custom_backend_name() -> str:
    """The device type of an accelerator that a plug-in provides, such as "npu"."""
    get = private("_C._get_privateuse1_backend_name")(sys.modules["torch"])
    return str(get())
