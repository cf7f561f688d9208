"""The typed tree: its grammar, its key paths, and a walk over its leaves.

A node is a JSON scalar, or an array that starts with a tag. docs/format-tree.md has the grammar
in words. Nothing here builds an object, so nothing here needs torch.
"""

import base64
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
from xxhash import xxh3_64_hexdigest

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.features import unsupported
from ckptmgr.format.files import name_problem
from ckptmgr.format.index import MAX_DEPTH, MAX_DIMS, Node

SCALARS = frozenset({type(None), bool, int, float, str})
TEXTS = frozenset(
    """int float complex decimal fraction uuid range ellipsis user_string date time datetime
    timedelta timezone path pure_posix_path pure_windows_path numpy_dtype numpy_type torch_dtype
    torch_device torch_size""".split()  # noqa: SIM905
)
SEQUENCES = frozenset(
    "list tuple set frozenset deque user_list chain_map slice object_array".split()  # noqa: SIM905
)
MAPPINGS = frozenset(
    """dict ordered_dict default_dict counter user_dict namespace simple_namespace
    module""".split()  # noqa: SIM905
)

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPECIAL = re.compile("[%/\ud800-\udfff]")
_ESCAPED = re.compile("%u(d[89a-f][0-9a-f]{2})|%(25)")


def is_text(value: str) -> bool:
    """Whether JSON can hold this string as it is."""
    return value.isascii() or not _SURROGATE.search(value)


def escape(text: str) -> str:
    """A key as one segment of a key path."""
    return _SPECIAL.sub(_escape_one, text)


def _escape_one(match: re.Match[str]) -> str:
    code = ord(match[0])
    return f"%{code:02X}" if code < 128 else f"%u{code:04x}"


def text_node(text: str) -> Node:
    """The node of any string."""
    return text if is_text(text) else ["str", _quote(text)]


def text_of(node: Node) -> str:
    """The inverse of `text_node`."""
    if type(node) is str:
        return node
    return _ESCAPED.sub(lambda match: chr(int(match[1] or match[2], 16)), node[1])


def _quote(text: str) -> str:
    return _SURROGATE.sub(_escape_one, text.replace("%", "%25"))


def object_key(name: str) -> str:
    """The key under which an index holds the object `name`: nearly always the name itself."""
    return name if is_text(name) and name[:1] != "\0" else "\0" + _quote(name)


def object_name(key: str) -> str:
    """The inverse of `object_key`."""
    return text_of(["str", key[1:]]) if key[:1] == "\0" else key


def label(key: Node) -> str:
    """A mapping's key as text."""
    return key if type(key) is str else msgspec.json.encode(key).decode()


def sendable(text: str) -> str:
    """Any string as one that JSON can hold, for a report between ranks."""
    return label(text_node(text))


def tag_of(node: Node) -> str | None:
    """A node's tag, or None for a JSON scalar."""
    return node[0] if type(node) is list else None


def pairs(entries: Any) -> Iterable[tuple[Node, Node]]:
    """The keys and values of a mapping node's entries, which have one of two forms."""
    if type(entries) is dict:
        return entries.items()
    return zip(entries[::2], entries[1::2], strict=True)


def entries_of(items: Sequence[tuple[Node, Node]]) -> Any:
    """The inverse of `pairs`."""
    if all(type(key) is str for key, _ in items):
        return dict(items)
    return [node for item in items for node in item]


def same(a: Node, b: Node) -> bool:
    """Whether two nodes are equal. For `==`, 1 is the same as 1.0 and as true."""
    return msgspec.json.encode(a) == msgspec.json.encode(b)


# The kinds of argument, as types that msgspec checks. docs/format-tree.md describes them.
_SIZE: Any = Annotated[int, msgspec.Meta(ge=0, le=(1 << 63) - 1)]
_SHAPE: Any = Annotated[list[_SIZE], msgspec.Meta(max_length=MAX_DIMS)]
_TEXT: Any = str | tuple[Literal["str"], str]
_DATA: Any = str | tuple[Literal["tensor"], str]
_PARAMETERS: Any = dict[str, tuple[str, _SHAPE | None, _TEXT | None]]
_FINGERPRINTS: Any = dict[str, tuple[str, _SHAPE, list[tuple[_SHAPE, _SHAPE, _SIZE]]]]
# These hold other nodes. Key paths lead only through the first such argument of a node.
_NODE: Any = Annotated[Any, "node"]
_ITEMS: Any = Annotated[list, "items"]
_ENTRIES: Any = Annotated[dict | list, "entries"]
_FIELDS: Any = Annotated[dict, "fields"]
#: The fields of a tensor that is saved as several others. Its row starts (str, _SHAPE, _PARTS).
_PARTS: Any = Annotated[dict, "parts"]

#: The arguments of each tag. All that the tools without torch know of a tag follows from its row.
GRAMMAR: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(TEXTS, (_TEXT,)),
    **dict.fromkeys(SEQUENCES, (_ITEMS,)),
    **dict.fromkeys(MAPPINGS, (_ENTRIES,)),
    "str": (str,),
    "bytes": (_DATA,),
    "bytearray": (_DATA,),
    "ndarray": (str, _SHAPE, _DATA),
    "numpy_scalar": (str, _DATA),
    "tensor": (str, Literal["grad", "parameter", "frozen_parameter"]),  # the role is optional
    "sparse": (str, _SHAPE, _PARTS),
    "quantized": (str, _SHAPE, _PARTS),
    "subclass": (str, _SHAPE, _PARTS, _FIELDS),
    "subclass_shards": (str, _SHAPE, _PARTS),
    "bytes_io": (_SIZE, _DATA),
    "torch_version": (_TEXT,),
    "instance": (Literal["dataclass", "enum", "named_tuple", "pydantic"], str, _NODE),
    "omegaconf": (_NODE, bool, bool),
    "deque": (_ITEMS, _SIZE | None),
    "object_array": (_ITEMS, _SHAPE),
    "ordered_dict": (_ENTRIES, _NODE),
    "default_dict": (_ENTRIES, str | None),
    "module": (_ENTRIES, _NODE),
    "trainable": (_NODE, _FINGERPRINTS),
    "custom": (str, _NODE),
    "pickle": (str, _DATA),
    "state": (_NODE,),
    "loader": (_NODE, bool, _FIELDS),
    "prepared": (str, _NODE),
    "optimizer": (list[tuple[_PARAMETERS, dict[str, Any]]], _FIELDS, _FIELDS),
    "generator": (str, _NODE),
    "rng": (_FIELDS,),
    "files": (str, list[str]),
    "per_rank": (str,),
    "keyed": (_ENTRIES,),
    "union": (_NODE, _ITEMS),
    "unsynced": (_NODE,),
}
TAGS = GRAMMAR.keys()
#: The tags of tensors, and of the values whose last argument is their bytes.
TENSORS = frozenset({"tensor", *(tag for tag, row in GRAMMAR.items() if _PARTS in row)})
BINARY = frozenset(tag for tag, row in GRAMMAR.items() if row[-1] is _DATA)
# For each tag, the position and the kind of each argument that holds nodes.
_NESTED = {
    tag: [(at, a) for at, a in enumerate(row, 1) if a in (_NODE, _ITEMS, _ENTRIES, _FIELDS, _PARTS)]
    for tag, row in GRAMMAR.items()
}


@cache
def _arguments_type(tag: str) -> type:
    """A struct, because msgspec would analyse a tuple type again at each call."""
    fields = [(f"argument{at}", kind) for at, kind in enumerate(GRAMMAR[tag])]
    return msgspec.defstruct(tag, fields, array_like=True)


def _fits(node: Node) -> bool:
    tag = node[0]
    try:
        msgspec.convert(node[1:], _arguments_type(tag))
    except msgspec.ValidationError:
        return False
    if len(node) != len(GRAMMAR[tag]) + 1:
        return False
    if tag == "trainable":
        return type(node[1]) is list and node[1][:1] == ["module"]
    if tag == "files":
        is_prefix = node[1].startswith("files/") and node[1][-1] == "/"
        return is_prefix and not any(map(name_problem, [node[1][:-1], *node[2]]))
    return all(
        type(node[at]) is dict or len(node[at]) % 2 == 0
        for at, kind in _NESTED[tag]
        if kind is _ENTRIES
    )


def _names_agree(groups: list[Any], state: dict[str, Node]) -> bool:
    names = [name for records, _ in groups for name in records]
    return len(set(names)) == len(names) and state.keys() <= set(names)


def _below(node: Node) -> list[Node]:
    """Every node directly within `node`, keys included."""
    found = [v for _, group in node[1] for v in group.values()] if node[0] == "optimizer" else []
    for at, kind in _NESTED[node[0]]:
        arg = node[at]
        found += [arg] if kind is _NODE else arg.values() if type(arg) is dict else arg
    return found


def malformed(where: str, problem: str) -> CorruptCheckpointError:
    """The error for a tree that breaks the grammar."""
    return CorruptCheckpointError(f"{where} is malformed: {problem}")


def check(tree: Node, where: str) -> None:
    """Raise `CorruptCheckpointError` unless `tree` follows the grammar. `where` names it.

    An unknown tag raises `UnsupportedFormatError` instead: a later version may have written it.
    """
    level = [tree]
    for depth in range(MAX_DEPTH + 1):
        deeper: list[Node] = []
        for node in level:
            if type(node) in SCALARS:
                continue
            # Fast paths for what a tree has once for each tensor, module and parameter.
            if type(node) is list and len(node) == 2:
                if node[0] == "tensor" and type(node[1]) is str:
                    continue
                if node[0] == "dict" and type(node[1]) is dict and depth < MAX_DEPTH:
                    deeper += node[1].values()
                    continue
            if type(node) is not list or not node or type(node[0]) is not str:
                raise malformed(where, "a node is neither a scalar nor a tagged array")
            if node[0] not in GRAMMAR:
                raise unsupported(where, f"has the tag {node[0][:50]!r}")
            if not _fits(node):
                raise malformed(where, f"a {node[0]!r} node has the wrong arguments")
            if node[0] == "optimizer" and not _names_agree(node[1], node[2]):
                raise malformed(where, "an optimizer has a parameter in no group, or in two")
            if _NESTED[node[0]] and depth == MAX_DEPTH:
                raise malformed(where, f"it is nested more than {MAX_DEPTH} deep")
            deeper += _below(node)
        if not deeper:
            return
        level = deeper


def nodes(tree: Node) -> Iterator[Node]:
    """Every tagged node of a checked tree, those that hold the bytes of a value included."""
    stack = [tree]
    while stack:
        node = stack.pop()
        if type(node) is list:
            yield node
            if node[0] != "tensor":
                stack += node[-1:] if node[0] in BINARY else _below(node)


class Leaf(NamedTuple):
    """`value` is a JSON scalar that differs where the values differ.

    For the kind "tensor" it is the tensor's name, for "files" the prefix of the files, and for
    "per_rank" the key of the tree among each rank's objects.
    """

    path: tuple[str, ...]
    kind: str
    value: Any


def walk(tree: Node, where: str = "the tree") -> Iterator[Leaf]:
    """Check `tree`, and yield its leaves in order. An empty container is a leaf too."""
    check(tree, where)
    stack: list[tuple[tuple[str, ...], Node]] = [((), tree)]
    while stack:
        path, node = stack.pop()
        node = unwrapped(node)
        if below := children(node):
            stack += [((*path, *keys), child) for keys, child in reversed(below)]
        else:
            yield Leaf(path, *_summary(node, where))


def unwrapped(node: Node) -> Node:
    """The node within those, such as `custom` and `state`, that add no key to a key path."""
    while type(node) is list and (nested := _NESTED[node[0]]) and nested[0][1] is _NODE:
        node = node[nested[0][0]]
    return node


def children(node: Node) -> list[tuple[tuple[str, ...], Node]]:
    """The nodes that key paths lead to from an unwrapped node, each with the keys on the way."""
    if type(node) is not list or not _NESTED[node[0]]:
        return []
    if node[0] != "optimizer":
        at, kind = _NESTED[node[0]][0]
        items = enumerate(node[at]) if kind is _ITEMS else pairs(node[at])
        return [((label(key),), child) for key, child in items]
    found: list[tuple[tuple[str, ...], Node]] = [(("state", k), v) for k, v in node[2].items()]
    for at, (_, options) in enumerate(node[1]):
        found += [(("param_groups", str(at), key), child) for key, child in options.items()]
    return found + [((key,), child) for key, child in node[3].items()]


def _summary(node: Node, where: str) -> tuple[str, Any]:
    if type(node) is not list:
        return ("none" if node is None else type(node).__name__), node
    tag, last = node[0], node[-1]
    if _NESTED[tag]:
        return tag, "empty"
    if GRAMMAR[tag] == (_TEXT,):
        return tag, node[1] if type(last) is str else last[1]
    if tag not in BINARY:
        return tag, node[1]
    if type(last) is list:
        return "tensor", last[1]
    data = inline_bytes(last, where)
    layout = _NUMBERS.get(node[1]) if tag == "numpy_scalar" else None
    if layout and struct.calcsize(layout) == len(data):
        return tag, repr(struct.unpack(layout, data)[0])
    kind = "".join(f"{arg} " for arg in node[1:-1])
    return tag, f"{kind}{len(data)} bytes, hash {xxh3_64_hexdigest(data)}"


_NUMBERS = {"<f8": "<d", "<f4": "<f", "<f2": "<e", "<i8": "<q", "<i4": "<i", "|b1": "?"}


def inline_bytes(text: str, where: str) -> bytes:
    """Decode bytes that a tree holds as base64."""
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise malformed(where, "it has bytes that are not base64") from None
