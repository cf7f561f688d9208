"""A loader that Accelerate prepared: a loader node, with what its `Recorder` knows as a field."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ckptmgr._compat import accelerate
from ckptmgr.errors import ConfigError, StateMismatchError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Encoder, Node, RestorePlan, register
from ckptmgr.state.handlers.generators import pack, unpack
from ckptmgr.state.handlers.loaders import PREPARED, LoaderHandler
from ckptmgr.state.handlers.prepared.epochs import WITHIN, Recorder, keeps_own_order, parts_of
from ckptmgr.state.modes import as_caller
from ckptmgr.state.objects import live_objects

_KIND = "accelerate"


def _setting(option: str) -> str:
    return f"Accelerator(dataloader_config=DataLoaderConfiguration({option}))"


_NOT_STATEFUL = f"does not keep its position. Set {_setting('use_stateful_dataloader=True')}."


def watch_loaders(objs: Any) -> None:
    """Record the epochs that the prepared loaders in `objs` begin from here on."""
    if accelerate.is_imported():
        for _, found in live_objects(objs, ""):
            if accelerate.is_prepared_loader(found) and _is_recordable(found):
                Recorder.of(found)


@register
class AccelerateLoaderHandler(LoaderHandler):
    priority = 27

    def claims(self, value: Any) -> bool:
        return accelerate.is_prepared_loader(value)

    def in_own_section(self, encoder: Encoder, value: Any) -> bool:
        return encoder.world_size > 1 and not encoder.is_keyed and _is_recordable(value)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        if not _is_stateful(value):
            raise UnsupportedTypeError(f"Cannot save {path!r}: this loader {_NOT_STATEFUL}")
        if not _is_recordable(value):
            if not _counts_suffice(value):
                raise UnsupportedTypeError(
                    f"Cannot save {path!r}: Accelerate dispatches its batches to several "
                    f"processes, and loses its position. Set {_setting('dispatch_batches=False')}."
                )
            return super().encode(encoder, value, path)
        recorder = Recorder.of(value)
        if recorder.phase == WITHIN and not recorder.saw_start and _has_drawn_order(value):
            seedable = f"set {_setting('use_seedable_sampler=True')} with shuffle=True, or "
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: Accelerate does not keep the order of a shuffled epoch, so "
                f"a resume would repeat samples. To keep it, {seedable * (not value.num_workers)}"
                "call manager.resume(objs) before the loop, also in a new run."
            )
        own = encoder.key(_converted(recorder.record(), pack), f"{path}/{PREPARED}")
        state = encoder.node(value.state_dict(), path)
        return ["loader", state, True, {PREPARED: ["prepared", _KIND, own]}]

    def state_dict(self, live: Any) -> Any:
        return live.state_dict()

    def plan_load(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        where = plan.where(path)
        if not _is_stateful(live):
            raise StateMismatchError(f"Cannot resume {where}: the target {_NOT_STATEFUL}")
        own: Node = node[3].get(PREPARED) if tree.tag_of(node) == "loader" else None
        if tree.tag_of(own) != "prepared" or own[1] != _KIND or not _is_recordable(live):
            super().plan_load(plan, node, path, live)
            if _has_drawn_order(live):
                plan.warn(
                    f"{where} lacks the order of its epoch. The rest of that epoch is shuffled "
                    "anew, so it may repeat some samples and miss others"
                )
            return
        packed = plan.value(own, f"{path}/{PREPARED}")
        with plan.parsing(path):
            record = _converted(packed, unpack)

        def load(state: Any) -> None:
            Recorder.of(live).restore(state, record, where)

        plan.after(plan.value(node[1], path), partial(as_caller, load))

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        if _has_drawn_order(live):
            raise ConfigError(
                f"The on_resize of {path!r} gave a state dict, which lacks the order of the epoch. "
                "Pass on_resize='keep', to begin a new epoch."
            )
        super().assign(plan, state, path, live)


def _converted(record: Any, convert: Callable[[str, Any], Any]) -> dict[str, Any]:
    """A record with its generators' states packed, or unpacked."""
    moments = {
        moment: {name: (kind, convert(kind, state)) for name, (kind, state) in states.items()}
        for moment, states in record["generators"].items()
    }
    return {**record, "generators": moments}


def _is_stateful(loader: Any) -> bool:
    return hasattr(accelerate.base_loader(loader), "next_iter_state")


def _is_recordable(loader: Any) -> bool:
    """A dispatcher of several processes fetches many batches ahead, and on the first one only."""
    is_shared = accelerate.is_dispatcher(loader) and loader.state.num_processes > 1
    return _is_stateful(loader) and not is_shared


def _counts_suffice(loader: Any) -> bool:
    """Whether the counts of batches, which alone a dispatcher corrects, are all of its state."""
    parts = parts_of(accelerate.base_loader(loader)).values()
    has_more = any(hasattr(part, "state_dict") or hasattr(part, "generator") for part in parts)
    return not has_more and not loader.num_workers


def _has_drawn_order(loader: Any) -> bool:
    """Whether the epoch's order came from a generator, which has moved on since."""
    base = accelerate.base_loader(loader)
    if keeps_own_order(base):
        return False
    # Workers begin the first epoch within `prepare`, before it puts the seedable sampler in.
    began_early = base.num_workers and (base.persistent_workers or not accelerate.epoch(loader))
    return any(
        hasattr(part, "generator") and (began_early or not accelerate.is_seedable(part))
        for path, part in parts_of(base).items()
        if path.startswith("sampler")
    )
