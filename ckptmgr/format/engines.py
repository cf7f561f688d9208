"""The tree of a DeepSpeed engine, as far as those who want only its weights must know it.

It is an object's state, a dict of tags that format 1 has. docs/deepspeed.md lists its keys.
"""

from ckptmgr.format.index import Node

#: The key that marks the dict, and holds the ZeRO stage; the key of the module's state dict.
MARK, WEIGHTS = "deepspeed_stage", "module"


def engine_parts(node: Node) -> dict[str, Node] | None:
    """The nodes within an engine's tree, by key. None for any other tree, even a malformed one."""
    match node:
        case ["state", ["dict", dict(parts)]] | ["dict", dict(parts)] if MARK in parts:
            return parts if WEIGHTS in parts else None
    return None
