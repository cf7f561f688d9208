"""The nodes that say how ranks held the node within them.

A resume takes them out before its walk, in `load/routing.py`. `load` looks through them.
"""

from typing import Any

from ckptmgr.state.handlers.base import Decoder, Handler, Node, RestorePlan, register


@register
class MarkerHandler(Handler):
    tags = ("union", "unsynced")

    def decode(self, decoder: Decoder, node: Node, path: str, live: Any) -> Any:
        if node[0] == "unsynced" and isinstance(decoder, RestorePlan):
            raise decoder.mismatch(path, f"has a copy for some ranks, but not for {decoder.rank}")
        return decoder.value(node[1], path, live)
