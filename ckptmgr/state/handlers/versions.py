"""`torch.__version__`, a string that compares as a version."""

from typing import Any

from torch.torch_version import TorchVersion

from ckptmgr.format import tree
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, register


@register
class TorchVersionHandler(Handler):
    tags = ("torch_version",)
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        return type(value) is TorchVersion

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        return ["torch_version", tree.text_node(str.__str__(value))]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        return TorchVersion(tree.text_of(node[1]))
