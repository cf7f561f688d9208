"""DeepSpeed's engine, saved as whole tensors by name, so that any stage and layout can resume it.

- `engine`: a live engine's weights and float32 copies, as views that know their place in the whole.
- `optimizer`: the inner optimizer's state, from flat partitions to parameters and back.
"""

from functools import partial
from typing import Any

from ckptmgr._compat import deepspeed
from ckptmgr.errors import UnsupportedTypeError, listed
from ckptmgr.format import tree
from ckptmgr.format.engines import MARK, WEIGHTS, engine_parts
from ckptmgr.state.handlers.base import Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.deepspeed.engine import EngineView
from ckptmgr.state.handlers.deepspeed.optimizer import OptimizerPlan, optimizer_node
from ckptmgr.state.handlers.modules import ModuleHandler, module_node, plan_module
from ckptmgr.state.handlers.optimizers import OptimizerHandler
from ckptmgr.state.handlers.user_files import as_state_dict
from ckptmgr.state.load.deferred import now
from ckptmgr.state.objects import Objects
from ckptmgr.state.tensors import DTYPE_NAMES, PLAIN, local_part

_COPIES = "fp32"
_COUNTERS = ("global_steps", "global_samples", "skipped_steps", "micro_steps")


@register
class EngineHandler(ModuleHandler):
    description = "a DeepSpeed engine"
    priority = 31
    levels = 8

    def claims(self, value: Any) -> bool:
        return deepspeed.is_engine(value)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        view = EngineView(value, f"Cannot save {path!r}", encoder.tensors.per_rank)
        encoder.result.engines.add(id(value))
        first = len(encoder.result.tensors)
        weights = module_node(encoder, view.module, f"{path}/{WEIGHTS}")
        parts = {MARK: int(value.zero_optimization_stage()), WEIGHTS: weights}
        if copies := view.copies():
            # With the buffers and the frozen parameters, which cost nothing, it is a state dict.
            own = {
                key: encoder.tensor(copy, f"{path}/{_COPIES}/{tree.escape(key)}", False, False)
                for key, copy in copies.items()
            }
            parts[_COPIES] = ["dict", tree.entries_of([*(_by_key(weights) | own).items()])]
        for tensor in encoder.result.tensors[first:]:
            tensor.is_parameter |= not tensor.is_buffer
        if view.optimizer is not None:
            parts["optimizer"] = optimizer_node(encoder, view, path)
        rest = _objects_in(value) | {name: getattr(value, name) for name in _COUNTERS}
        if view.loss_scale is not None:
            rest["loss_scale"] = {n: getattr(view.loss_scale, n) for n in deepspeed.LOSS_SCALE}
        return ["state", ["dict", parts | encoder.entries(rest, path)]]

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return None  # every rank has every key

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        if tree.tag_of(node) == "files":  # by the module's keys, which the engine prefixes
            node = as_state_dict(plan, node, plan.objects.view(live.module))
        super().restore(plan, node, path, live)

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        view = EngineView(live, f"Cannot resume into {path!r}", plan.tensors.rank is not None)
        if plan.renaming is not None or plan.tensors.resizing.on_shape != "raise":
            raise view.refusal(
                "rename and on_shape do not apply to an engine. Restore into the module before "
                "deepspeed.initialize"
            )
        plan.engines.add(id(live))
        parts = engine_parts(node)
        if parts is None:
            _plan_weights(plan, _without_engine_prefix(node, view), None, path, view)
            if view.optimizer is not None:
                plan.warn(
                    f"{plan.where(path)} has only weights. The engine's optimizer, scheduler and "
                    "counters stay as they are, unless objs has them under other names"
                )
            return
        _plan_weights(plan, parts[WEIGHTS], parts.get(_COPIES), path, view)
        if view.optimizer is None:
            return
        if tree.tag_of(parts.get("optimizer")) == "optimizer":
            OptimizerPlan(plan, view, f"{path}/optimizer").add(parts["optimizer"])
        else:
            plan.absent(f"{path}/optimizer")
        _plan_objects(plan, parts, path, live)
        _plan_loss_scale(plan, parts.get("loss_scale"), f"{path}/loss_scale", view)
        counters = {name: parts[name] for name in _COUNTERS if name in parts}
        if set(map(type, counters.values())) - {int}:
            raise plan.mismatch(path, "has a counter of steps that is not an integer")
        plan.actions.append(partial(_set_counters, live, counters))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        raise UnsupportedTypeError(
            f"Cannot resume into {path!r}: an on_resize cannot give a DeepSpeed engine its state. "
            "Save the engine without PerRank, and it resumes on any number of ranks."
        )


@register
class ZeroOptimizerHandler(OptimizerHandler):
    """Only gives better advice than to pickle the loss scaler in this optimizer's state dict."""

    priority = 25

    def claims(self, value: Any) -> bool:
        return deepspeed.is_zero_optimizer(value)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        if not (encoder.allow_pickle or encoder.tensors.per_rank):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is the optimizer of a DeepSpeed engine, and has only "
                "this rank's partitions. Leave it out, and put the engine in objs, which holds it."
            )
        return super().encode(encoder, value, path)


def _by_key(mapping: Node) -> dict[str, Node]:
    items = tree.pairs(mapping[1]) if tree.tag_of(mapping) in tree.MAPPINGS else ()
    return {key: node for key, node in items if type(key) is str}


def _objects_in(engine: Any) -> dict[str, Any]:
    found = {"lr_scheduler": engine.lr_scheduler, "grad_scaler": deepspeed.grad_scaler(engine)}
    return {name: each for name, each in found.items() if each is not None}


def _without_engine_prefix(node: Node, view: EngineView) -> Node:
    """An engine's own `state_dict` has "module." before each key, and a bare module's has not."""
    node = node[1] if tree.tag_of(node) == "state" else node
    saved, prefix = _by_key(node), f"{WEIGHTS}."
    if not saved or any(key in view.module.state or not key.startswith(prefix) for key in saved):
        return node
    return ["dict", {key.removeprefix(prefix): item for key, item in saved.items()}]


def _plan_weights(
    plan: RestorePlan, weights: Node, copies: Node, path: str, view: EngineView
) -> None:
    """The optimizer's copies get the weights too, as each step overwrites the module from them."""
    saved = view.module.without_wrappers(_by_key(weights))
    exact, own = _by_key(copies), view.copies()
    if finer := {key: exact[key] for key in exact if _is_cast(plan, saved.get(key), view, key)}:
        weights = [weights[0], _by_key(weights) | finer, *weights[2:]]
    plan_module(plan, weights, f"{path}/{WEIGHTS}", view.module)
    for key, copy in own.items():
        node: Node = exact.get(key, saved.get(key))
        at = f"{path}/{_COPIES}/{key}"
        if key not in saved:
            continue
        if tree.tag_of(node) != "tensor":
            raise plan.mismatch(at, "is not a plain tensor, but the engine trains one there")
        plan.tensors.fill(node[1], copy, at, must=True)
    if rounded := [key for key in own if exact and key in saved and key not in exact]:
        plan.warn(
            f"{plan.where(path)} has no float32 copy of {listed(rounded)}. The optimizer goes on "
            "from the module's weights"
        )
    if view.is_partitioned:
        # ZeRO-3 keeps small parameters gathered. The next forward pass gathers them again.
        plan.actions.append(view.engine.empty_partition_cache)


def _is_cast(plan: RestorePlan, node: Node, view: EngineView, key: str) -> bool:
    """Whether a weight gets another dtype. Then its copy is the better source."""
    live = local_part(view.module.state.get(key))
    if tree.tag_of(node) != "tensor" or type(live) not in PLAIN:
        return False
    return plan.tensors.entry(node[1]).dtype != DTYPE_NAMES.get(live.dtype)


def _plan_objects(plan: RestorePlan, parts: dict[str, Node], path: str, engine: Any) -> None:
    objects = _objects_in(engine)
    for name, live in objects.items():
        if name in parts:
            plan.value(parts[name], f"{path}/{name}", live)
        else:
            plan.absent(f"{path}/{name}")
    if "lr_scheduler" in parts and "lr_scheduler" not in objects:
        plan.problem(f"the checkpoint has {path + '/lr_scheduler'!r}, and the engine has none")


def _plan_loss_scale(plan: RestorePlan, node: Node, path: str, view: EngineView) -> None:
    if view.loss_scale is None:
        return
    if _by_key(node).keys() >= set(deepspeed.LOSS_SCALE):
        saved, scale = plan.value(node, path), view.loss_scale
        plan.actions.append(lambda: vars(scale).update(_loss_scale(now(saved))))
    else:
        plan.warn(f"There is no {plan.where(path)}. The loss scale stays as it is")


def _loss_scale(saved: dict[str, Any]) -> dict[str, Any]:
    return {name: saved[name] for name in deepspeed.LOSS_SCALE}


def _set_counters(engine: Any, counters: dict[str, int]) -> None:
    for name, count in counters.items():
        setattr(engine, name, count)
    # The engine steps when this count is a multiple of its own accumulation, which may be new.
    if engine.micro_steps % engine.gradient_accumulation_steps():
        engine.micro_steps = engine.global_steps * engine.gradient_accumulation_steps()
