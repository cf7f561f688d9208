"""What an export for `from_pretrained` needs beside the weights: `Pretrained`, and its handler."""

import copy
import json
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import (  # type: ignore[import-untyped,unused-ignore]
    extract_model_from_parallel,
)
from transformers import PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save
from transformers.utils.import_utils import is_peft_available

from ckptmgr.convert.model_folder import ADAPTER_KEYS, ADAPTER_WEIGHTS, FILES_IN_MODULE
from ckptmgr.errors import ConfigError, UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.format.engines import WEIGHTS, engine_parts
from ckptmgr.state.handler import handler_of
from ckptmgr.state.handlers.base import Encoder, Handler, Node, RestorePlan, register
from ckptmgr.state.module_view import ModuleView
from ckptmgr.state.objects import Objects
from ckptmgr.state.tensors import PLAIN


class Pretrained:
    """A model in `objs`, with its configuration and tokenizer, so that `export` gives a folder for
    `from_pretrained` or `PeftModel.from_pretrained`.

    `model` is a `PreTrainedModel` or a `PeftModel`, bare, wrapped or sharded. It is saved as the
    module that it is, so the checkpoint also resumes into the bare model. `tokenizer` may be any
    processor with `save_pretrained`. A resume changes neither it nor the configuration.
    """

    __slots__ = ("model", "tokenizer")

    def __init__(self, model: Any, tokenizer: Any = None) -> None:
        if not (isinstance(_bare(model), PreTrainedModel) or _is_peft(_bare(model))):
            raise ConfigError(
                f"Pretrained takes a PreTrainedModel or a PeftModel, not a {type(model).__name__}."
            )
        if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
            raise ConfigError(f"A {type(tokenizer).__name__} is no tokenizer or processor.")
        self.model, self.tokenizer = model, tokenizer

    def __repr__(self) -> str:
        return f"Pretrained(<{type(self.model).__name__}>)"


@register
class PretrainedHandler(Handler):
    """Saves the module's own node, with the files in its metadata, which a module ignores."""

    family = "object"
    description = "a Pretrained"
    types = (Pretrained,)

    def contents(self, value: Any) -> Any:
        return value.model

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        node = encoder.node(value.model, path)
        module: Node = (engine_parts(node) or {}).get(WEIGHTS, node)
        if tree.tag_of(module) != "module":
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: this {type(value.model).__name__} is not saved as a "
                "module. Put it into objs without Pretrained."
            )
        # One rank writes the files: PEFT's sets come out in another order in each process.
        files = encoder.node(_Files(None if encoder.rank else value), f"{path}.pretrained")
        metadata = tree.pairs(module[2][1]) if tree.tag_of(module[2]) in tree.MAPPINGS else ()
        module[2] = ["ordered_dict", tree.entries_of([*metadata, (FILES_IN_MODULE, files)]), None]
        return node

    def held_state(self, objects: Objects, node: Node, live: Any, is_divided: bool) -> Any:
        return handler_of(live.model).held_state(objects, node, live.model, is_divided)

    def restore(self, plan: RestorePlan, node: Node, path: str, live: Any) -> None:
        handler_of(live.model).restore(plan, node, path, live.model)

    def assign(self, plan: RestorePlan, state: Any, path: str, live: Any) -> None:
        handler_of(live.model).assign(plan, state, path, live.model)


class _Files:
    def __init__(self, pretrained: Pretrained | None) -> None:
        self._pretrained = pretrained

    def serialize(self, target: Path) -> None:
        if self._pretrained is not None:
            write_files(self._pretrained.model, self._pretrained.tokenizer, target)

    def deserialize(self, source: Path) -> None:
        """Never called: a resume leaves the configuration and the tokenizer as they are."""


def write_files(model: Any, tokenizer: Any, folder: Path) -> None:
    """Write what `save_pretrained` does, except the weights. It needs no other rank."""
    model = _bare(model)
    if _is_peft(model) or getattr(model, "peft_config", None):
        _write_adapters(model, folder)
    elif isinstance(model, PreTrainedModel):
        config: Any = copy.deepcopy(model.config)
        config.dtype, config.architectures = model.dtype, [_class_of(model).__name__]
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.save_pretrained(folder)
    if tokenizer is not None:
        tokenizer.save_pretrained(folder)


def _write_adapters(model: Any, folder: Path) -> None:
    """Each adapter's configuration, and under which of the module's keys its weights are saved."""
    from peft import get_peft_model_state_dict

    view = ModuleView(model)
    is_whole = all(type(p) in PLAIN and p.numel() for p in model.parameters())
    base = model.get_base_model() if _is_peft(model) else model
    if (getattr(base, "tp_size", None) or 1) > 1:
        raise UnsupportedTypeError(
            "Pretrained does not support PEFT with tensor parallelism. Put the model into objs "
            "without it."
        )
    # Only the keys matter here, and PEFT would gather a DTensor while the other ranks go on.
    state = {key: _stand_in(value) for key, value in view.raw_state.items()}
    saved_as = {id(state[raw]): key for key, raw in view.raw_keys.items()}
    # An adapter that Transformers itself has added lacks the prefix of a PeftModel's keys.
    prefix = "" if _is_peft(model) else "base_model.model."
    files: dict[str, dict[str, str]] = {}
    for name, live in model.peft_config.items():
        place, config = "" if name == "default" else f"{name}/", copy.deepcopy(live)
        config.inference_mode = True
        config.base_model_name_or_path = live.base_model_name_or_path or base.name_or_path or None
        cls = _class_of(base)
        mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
        config.save_pretrained(
            str(folder / place), auto_mapping_dict=None if config.task_type else mapping
        )
        is_listed = not live.is_prompt_learning
        weights = get_peft_model_state_dict(model, dict(state), name) if is_listed else {}
        if is_listed and all(id(tensor) in saved_as for tensor in weights.values()):
            keys = {prefix + key: saved_as[id(tensor)] for key, tensor in weights.items()}
            files[place + ADAPTER_WEIGHTS] = keys
        elif is_whole:
            # PEFT computes what it saves, as for a prompt, so the file itself is stored.
            model.save_pretrained(str(folder))
            return
        else:
            raise UnsupportedTypeError(
                f"PEFT computes the saved weights of the adapter {name!r} ({live.peft_type}) from "
                "whole parameters, and this model is sharded. Train it without sharding."
            )
    (folder / ADAPTER_KEYS).write_text(json.dumps(files))


def _stand_in(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and type(value) not in PLAIN:
        return torch.empty(value.shape, dtype=value.dtype, device="meta")
    return value


def _bare(model: Any) -> Any:
    return extract_model_from_parallel(model, keep_torch_compile=False)


def _class_of(model: Any) -> type:
    """FSDP2 gives a module a subclass of its own class."""
    return next(cls for cls in type(model).__mro__ if not cls.__name__.startswith("FSDP"))


def _is_peft(model: Any) -> bool:
    if not is_peft_available():
        return False
    from peft import PeftModel

    return isinstance(model, PeftModel)
