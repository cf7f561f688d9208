"""`BytesIO`, with its position. A resume refills the caller's in place."""

from functools import partial
from io import BytesIO
from typing import Any

import numpy as np

from ckptmgr.state.handler import Unsupported
from ckptmgr.state.handlers.arrays import decode_data, encode_data
from ckptmgr.state.handlers.base import Decoder, Encoder, Handler, Node, RestorePlan, register


@register
class BytesIOHandler(Handler):
    tags = ("bytes_io",)
    prefers_pickle = True

    def claims(self, value: Any) -> bool:
        return type(value) is BytesIO

    def encode(self, encoder: Encoder, value: Any, path: str) -> Node:
        if value.closed:
            raise Unsupported("it is a closed BytesIO")
        data = np.frombuffer(value.getvalue(), np.uint8)
        return ["bytes_io", value.tell(), encode_data(encoder, data, path)]

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        data = decode_data(decoder, node[2], path)

        def build() -> BytesIO:
            stream = BytesIO(data.data)
            stream.seek(node[1])
            return stream

        return decoder.once_read(node, build)

    def update(self, plan: RestorePlan, node: Node, path: str, live: Any, is_top: bool) -> Any:
        if not self.claims(live) or live.closed or id(live) in plan.refilled:
            return plan.replacement(node, path, live)
        plan.refilled[id(live)] = node
        plan.after(self.decode(plan, node, path, None), partial(_refill, live))
        return live


def _refill(live: BytesIO, saved: BytesIO) -> None:
    live.seek(0)
    live.truncate()
    live.write(saved.getvalue())
    live.seek(saved.tell())
