"""Where DeepSpeed keeps a training's state, and its marks on a module. This never imports it.

Its public accessors gather whole tensors or copy into them, and cannot create an optimizer's state.
So the flat buffers are read here, and the tests compare them with what those accessors give.
"""

import sys
from collections.abc import Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from ckptmgr._compat import torch as compat

#: On a parameter of ZeRO-3: its true shape.
FULL_SHAPE = "ds_shape"
#: On a parameter of which an optimizer has a float32 copy: at ZeRO-1 and 2 or in bf16; at ZeRO-3.
COPIED, COPIED_AT_STAGE_3 = "_hp_mapping", "_z3_optimizer"
#: What changes in a dynamic loss scale. The rest of it comes from the config.
LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


class Piece(NamedTuple):
    """The elements of a flattened parameter from `start` on, which lie at `within` in a master."""

    parameter: torch.Tensor
    start: int
    within: slice


class Master(NamedTuple):
    """A tensor that the inner optimizer steps, and by which it keys its state.

    A flat one is this rank's partition of several parameters, and has a piece for each of them,
    which may be empty. Any other is one whole parameter, or a float32 copy of it.
    """

    tensor: torch.Tensor
    group: int
    pieces: list[Piece]
    is_flat: bool


def is_imported() -> bool:
    return "deepspeed" in sys.modules


def is_partitioned(tensor: Any) -> bool:
    """Whether this is what ZeRO-3 leaves in a module in place of a parameter."""
    marks = getattr(tensor, "__dict__", {})
    if FULL_SHAPE in marks:
        return bool(tensor.numel() != prod(marks[FULL_SHAPE]))
    return "ds_id" in marks and not tensor.numel()


def manages_weights(modules: Iterable[Any]) -> bool:
    """Whether what counts for any of these modules' own parameters lies in DeepSpeed's hands."""
    return any(
        _is_engine_with_copies(module) or any(map(_is_managed, compat.parameters(module).values()))
        for module in modules
    )


def _is_managed(parameter: Any) -> bool:
    marks = getattr(parameter, "__dict__", None)
    if not marks:
        return False
    return COPIED in marks or marks.get(COPIED_AT_STAGE_3) is not None or is_partitioned(parameter)


def _is_engine_with_copies(module: Any) -> bool:
    if not hasattr(type(module), "zero_optimization_stage"):
        return False
    optimizer = getattr(module, "optimizer", None)
    return module.zero_optimization_stage() > 0 or hasattr(optimizer, "refresh_fp32_params")


def is_engine(value: Any) -> bool:
    cls = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    return cls is not None and isinstance(value, cls)


def engines_among(values: Iterable[Any]) -> list[Any]:
    """By type alone, since `isinstance` may run the code of a lazy proxy."""
    cls = getattr(sys.modules.get("deepspeed"), "DeepSpeedEngine", None)
    return [value for value in values if issubclass(type(value), cls)] if cls else []


def is_zero_optimizer(value: Any) -> bool:
    cls = getattr(sys.modules.get("deepspeed.runtime.base_optimizer"), "ZeROOptimizer", None)
    return cls is not None and isinstance(value, cls)


def unsupported_features(engine: Any) -> list[str]:
    """The features in use that keep state elsewhere, or lay it out otherwise."""
    offloads = engine.zero_offload_optimizer(), engine.zero_offload_param()
    is_quantized = engine.zero_quantized_weights() or engine.zero_quantized_nontrainable_weights()
    features = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor parallelism": engine.mp_world_size > 1 or _ask(engine, "autotp_size") > 1,
        "MoE layers": engine.has_moe_layers,
        "offloading": any(each is not None and each.device != "none" for each in offloads),
        "offload_states": getattr(engine.optimizer, "offloaded_states", None),
        "ZeRO++": engine.zero_hpz_partition_size() > 1 or is_quantized,
        "Muon": any(getattr(each, "use_muon", False) for each in engine.module.parameters()),
        "DeepCompile": _ask(engine, "is_deepcompile_enabled"),
        "curriculum learning": _ask(engine, "curriculum_learning_enabled"),
        "random-LTD": _ask(engine, "random_ltd_enabled"),
        "the hybrid engine": type(engine).__name__ == "DeepSpeedHybridEngine",
    }
    found = [name for name, is_used in features.items() if is_used]
    kind = type(engine.optimizer).__name__
    is_known = kind in _LAYOUTS or _trains_nothing(engine) or not _is_wrapped(engine)
    return found or ([] if is_known else [f"DeepSpeed's {kind}"])


def _ask(engine: Any, method: str) -> Any:
    """The answer of a method that only some versions have, or else 0."""
    return getattr(engine, method)() if hasattr(type(engine), method) else 0


def is_accumulating(engine: Any) -> bool:
    """Whether it holds the gradients of some micro-batches of a step."""
    if not getattr(engine, "managed_gradient_accumulation", lambda: True)():
        return bool(engine._unmanaged_backward_count)
    # Accelerate sets the boundary itself, and then `micro_steps` counts only whole steps.
    if engine._is_gradient_accumulation_boundary is not None:
        return not engine._is_gradient_accumulation_boundary
    return bool(engine.micro_steps % engine.gradient_accumulation_steps())


def _trains_nothing(engine: Any) -> bool:
    inner = getattr(engine.optimizer, "optimizer", engine.optimizer)
    return inner is None or type(inner).__name__ in ("DeepSpeedZeRoOffload", "DummyOptim")


def _is_wrapped(engine: Any) -> bool:
    return engine.optimizer is not engine.basic_optimizer


def inner_optimizer(engine: Any) -> Any:
    """The torch optimizer that steps the masters, or None in an engine for inference."""
    if _trains_nothing(engine):
        return None
    return engine.optimizer.optimizer if _is_wrapped(engine) else engine.optimizer


def masters(engine: Any) -> list[Master]:
    """All that the optimizer steps on this rank, in one order on all ranks."""
    if _trains_nothing(engine):
        return []
    if _is_wrapped(engine):
        return list(_LAYOUTS[type(engine.optimizer).__name__](engine.optimizer))
    groups = [group["params"] for group in engine.optimizer.param_groups]
    return list(_whole(groups, groups))


def weights_and_copies(engine: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Flat views of the elements that this rank steps: in the module, and in the optimizer."""
    for master in masters(engine) if _is_wrapped(engine) else ():
        for parameter, start, within in master.pieces:
            copy = master.tensor.detach().reshape(-1)[within]
            own, at = partition(parameter) if has_partition(parameter) else (parameter, 0)
            weight = own.detach().reshape(-1)[start - at :][: len(copy)]
            # Padding is left out, and so is what was offloaded to a disk.
            count = min(prod(full_shape(parameter)) - start, len(copy), len(weight))
            if count > 0:
                yield weight[:count], copy[:count]


def _whole(copies: Any, groups: Any) -> Iterator[Master]:
    for index, (own, group) in enumerate(zip(copies, groups, strict=True)):
        for copy, parameter in zip(own, group, strict=True):
            yield Master(copy, index, [Piece(parameter, 0, slice(None))], False)


def _cut_by_group(zero: Any, copies: Any, groups: Any, buffers: Any) -> Iterator[Master]:
    """A group's parameters are views of one buffer, of which each rank copies an equal part."""
    for index, (copy, group, buffer) in enumerate(zip(copies, groups, buffers, strict=True)):
        first, pieces = dist.get_rank(zero.real_dp_process_group[index]) * len(copy), []
        for parameter in group:
            # By address: `round_robin_gradients` reorders the buffer, and alignment pads it.
            at = (parameter.data_ptr() - buffer.data_ptr()) // buffer.itemsize
            if not 0 <= at <= len(buffer) - parameter.numel():
                raise ValueError("a parameter was moved out of its optimizer's buffer")
            low, high = (min(max(n - first, 0), len(copy)) for n in (at, at + parameter.numel()))
            pieces.append(Piece(parameter, first + low - at if low < high else 0, slice(low, high)))
        yield Master(copy, index, pieces, True)


def _cut_by_parameter(zero: Any) -> Iterator[Master]:
    """Each parameter is partitioned by itself, and a sub-group joins this rank's partitions."""
    pairs = zip(zero.fp32_partitioned_groups_flat, zero.fp16_groups, strict=True)
    for index, (copy, sub_group) in enumerate(pairs):
        at, pieces = 0, []
        for parameter in sub_group:
            local, start = partition(parameter)
            pieces.append(Piece(parameter, start, slice(at, at + len(local))))
            at += len(local)
        if at != len(copy):
            raise ValueError("a sub-group is not as long as its partitions")
        yield Master(copy, zero.sub_group_to_group_id[index], pieces, True)


_LAYOUTS = {
    "FP16_UnfusedOptimizer": lambda own: _whole(own.fp32_groups, own.fp16_groups),
    "BF16_Optimizer": lambda own: _cut_by_group(
        own, own.fp32_groups_flat_partition, own.bf16_groups, own.bf16_groups_flat
    ),
    "DeepSpeedZeroOptimizer": lambda own: _cut_by_group(
        own, own.single_partition_of_fp32_groups, own.bit16_groups, own.bit16_groups_flat
    ),
    "DeepSpeedZeroOptimizer_Stage3": _cut_by_parameter,
}


def has_partition(parameter: Any) -> bool:
    """Whether this is a parameter of ZeRO-3, be it gathered for the moment or not."""
    return FULL_SHAPE in vars(parameter)


def partition(parameter: Any) -> tuple[torch.Tensor, int]:
    """This rank's flat, padded part of a parameter of ZeRO-3, and where in the whole it starts."""
    local = parameter.ds_tensor
    return local, dist.get_rank(parameter.ds_process_group) * len(local)


def full_shape(parameter: Any) -> tuple[int, ...]:
    return tuple(getattr(parameter, FULL_SHAPE, parameter.shape))


def dynamic_loss_scale(engine: Any) -> Any:
    """The object that has the attributes `LOSS_SCALE`, or None if the scale never changes."""
    if (scaler := getattr(engine.optimizer, "loss_scaler", None)) is not None:
        return scaler if scaler.dynamic else None
    if type(engine.optimizer).__name__ != "FP16_UnfusedOptimizer":
        return None
    config = engine.optimizer.loss_scale_config
    return config if config.dynamic_loss_scale else None


def grad_scaler(engine: Any) -> Any:
    """The `GradScaler` that `torch_autocast` uses with float16, or None."""
    scaler = getattr(engine.optimizer, "torch_autocast_gradscaler", None)
    return scaler or getattr(engine, "torch_autocast_z0_gradscaler", None)


def relink_state(engine: Any, has_state: bool) -> None:
    """Point `safe_get_full_optimizer_state` at state tensors that a resume has created."""
    zero = engine.optimizer
    if hasattr(zero, "_hp_optimizer_states_linked"):
        zero._hp_optimizer_states_linked = False
        if has_state:
            zero._lazy_init_hp_params_optimizer_state()
