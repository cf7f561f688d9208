"""Whatever no other handler can save: it is pickled with `allow_pickle`, and else refused."""

import pickle
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ckptmgr.errors import UnsupportedTypeError
from ckptmgr.format import tree
from ckptmgr.state.handler import Unsupported, handler_of, type_name
from ckptmgr.state.handlers.arrays import decode_data, encode_data
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register


@register
class PickleHandler(Handler):
    tags = ("pickle",)

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        if isinstance(value, type):
            raise Unsupported(f"it is the class {type_name(value)}")
        raise Unsupported(f"{type_name(type(value))} is not a type that is saved as it is")

    def encode_fallback(self, encoder: Encoder, value: Any, path: str, why: Unsupported) -> Node:
        if isinstance(value, torch.Tensor) and _has_no_values(value):
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: it is a {type_name(type(value))} that only stands for a "
                "tensor, and has no values. Materialize it, or leave it out."
            ) from None
        if not encoder.allow_pickle:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: {why}. Convert it to plain values, pass its type to "
                "ckptmgr.register_type, or pass allow_pickle=True."
            ) from None
        try:
            data = pickle.dumps(value, protocol=5)
        except Exception as error:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: {why}, and pickle fails on it too: {error}"
            ) from error
        try:
            pickle.loads(data)
        except Exception as error:
            raise UnsupportedTypeError(
                f"Cannot save {path!r}: {why}, and its pickle does not load again: {error!r}. "
                "Convert it to plain values, or pass its type to ckptmgr.register_type."
            ) from error
        name = tree.escape(type_name(type(value)))
        return ["pickle", name, encode_data(encoder, np.frombuffer(data, np.uint8), path)]

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        if handler_of(live).prefers_pickle:
            return plan.value(node, path)  # the pickle has its own copies of the objects within
        return plan.replacement(node, path, live)

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if not decoder.allow_pickle:
            raise UnsupportedTypeError(
                f"{decoder.where(path)} is a pickled {node[1][:200]!r}, and unpickling can run any "
                "code. Pass allow_pickle=True if you trust this checkpoint."
            )
        data = decode_data(decoder, node[2], path)

        def build() -> Any:
            try:
                return pickle.loads(data.data)
            except Exception as error:
                raise UnsupportedTypeError(
                    f"{decoder.where(path)} cannot be unpickled: {error!r}. "
                    "Make its class importable under the name that it had."
                ) from error

        return decoder.once_read(node, build)


def _has_no_values(tensor: torch.Tensor) -> bool:
    with suppress(Exception):  # a subclass may support next to nothing
        return type(tensor).__name__ == "FakeTensor" or tensor.is_meta
    return False
