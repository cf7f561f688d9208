"""The typed tree: its grammar, its key paths, and a walk over its leaves.

A node is a JSON scalar, or an array that starts with a tag. docs/format-tree.md has the grammar
in words. Nothing here builds an object, so nothing here needs torch.
"""

import base64
import re
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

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
TENSOR_ROLES = ("grad", "parameter", "frozen_parameter")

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


def _is_str(arg: Any) -> bool:
    return type(arg) is str


def _is_text(arg: Any) -> bool:
    return type(arg) is str or _is_pair(arg, "str")


def _is_data(arg: Any) -> bool:
    return type(arg) is str or _is_pair(arg, "tensor")


def _is_pair(arg: Any, tag: str) -> bool:
    return type(arg) is list and len(arg) == 2 and arg[0] == tag and type(arg[1]) is str


def _is_flat_dict(arg: Any) -> bool:
    return type(arg) is list and len(arg) == 2 and arg[0] == "dict" and type(arg[1]) is dict


def _is_list(arg: Any) -> bool:
    return type(arg) is list


def _is_dict(arg: Any) -> bool:
    return type(arg) is dict


def _is_entries(arg: Any) -> bool:
    return type(arg) is dict or (type(arg) is list and len(arg) % 2 == 0)


def _is_size(arg: Any) -> bool:
    return type(arg) is int and 0 <= arg < 1 << 63


def _is_shape(arg: Any) -> bool:
    return type(arg) is list and len(arg) <= MAX_DIMS and all(map(_is_size, arg))


def _is_name(arg: Any) -> bool:
    return type(arg) is str and name_problem(arg) is None


def _is_prefix(arg: Any) -> bool:
    return type(arg) is str and arg.startswith("files/") and arg[-1] == "/" and _is_name(arg[:-1])


def _is_group(arg: Any) -> bool:
    return _fits(arg, (_is_dict, _is_dict)) and all(map(_is_parameter, arg[0].values()))


def _names_agree(groups: list[Any], state: dict[str, Node]) -> bool:
    names = [name for records, _ in groups for name in records]
    return len(set(names)) == len(names) and state.keys() <= set(names)


def _is_parameter(arg: Any) -> bool:
    return (
        type(arg) is list
        and len(arg) == 3
        and type(arg[0]) is str
        and (arg[1] is None or _is_shape(arg[1]))
        and (arg[2] is None or _is_text(arg[2]))
    )


def _is_node(arg: Any) -> bool:
    return True  # `check` comes to it through `_below`


def _fits(args: Any, tests: Sequence[Callable[[Any], bool]]) -> bool:
    return (
        type(args) is list
        and len(args) == len(tests)
        and all(test(arg) for test, arg in zip(tests, args, strict=True))
    )


_ARGUMENTS: dict[str, tuple[Callable[[Any], bool], ...]] = {
    **dict.fromkeys(TEXTS, (_is_text,)),
    **dict.fromkeys(SEQUENCES, (_is_list,)),
    **dict.fromkeys(MAPPINGS, (_is_entries,)),
    "str": (_is_str,),
    "bytes": (_is_data,),
    "bytearray": (_is_data,),
    "ndarray": (_is_str, _is_shape, _is_data),
    "numpy_scalar": (_is_str, _is_data),
    "tensor": (_is_str, TENSOR_ROLES.__contains__),
    "sparse": (_is_str, _is_shape, _is_dict),
    "deque": (_is_list, lambda limit: limit is None or _is_size(limit)),
    "object_array": (_is_list, _is_shape),
    "ordered_dict": (_is_entries, _is_node),
    "default_dict": (_is_entries, lambda factory: factory is None or _is_str(factory)),
    "module": (_is_entries, _is_node),
    "custom": (_is_str, _is_node),
    "pickle": (_is_str, _is_data),
    "state": (_is_node,),
    "loader": (_is_node, lambda started: type(started) is bool, _is_dict),
    "optimizer": (lambda groups: _is_list(groups) and all(map(_is_group, groups)), *[_is_dict] * 2),
    "generator": (_is_str, _is_node),
    "rng": (_is_dict,),
    "files": (_is_prefix, lambda folders: _is_list(folders) and all(map(_is_name, folders))),
    "per_rank": (_is_str,),
}
TAGS = _ARGUMENTS.keys()


def _below(node: Node) -> Sequence[Node] | None:
    """Every node directly within `node`, keys included. None for a leaf."""
    tag = node[0]
    if tag in SEQUENCES:
        return list(node[1])
    if tag in MAPPINGS:
        return [*(node[1].values() if type(node[1]) is dict else node[1]), *node[2:]]
    if tag == "optimizer":
        options = [value for _, group in node[1] for value in group.values()]
        return [*options, *node[2].values(), *node[3].values()]
    if tag == "loader":
        return [node[1], *node[3].values()]
    if tag in ("sparse", "rng"):
        return list(node[-1].values())
    return [node[-1]] if tag in ("custom", "state", "generator") else None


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
            if _is_pair(node, "tensor") or type(node) in SCALARS:
                continue
            if _is_flat_dict(node) and depth < MAX_DEPTH:  # one for each module and parameter
                deeper += node[1].values()
                continue
            if type(node) is not list or not node or type(node[0]) is not str:
                raise malformed(where, "a node is neither a scalar nor a tagged array")
            if node[0] not in _ARGUMENTS:
                raise unsupported(where, f"has the tag {node[0][:50]!r}")
            if not _fits(node[1:], _ARGUMENTS[node[0]]):
                raise malformed(where, f"a {node[0]!r} node has the wrong arguments")
            if node[0] == "optimizer" and not _names_agree(node[1], node[2]):
                raise malformed(where, "an optimizer has a parameter in no group, or in two")
            below = _below(node)
            if below is not None and depth == MAX_DEPTH:
                raise malformed(where, f"it is nested more than {MAX_DEPTH} deep")
            deeper += below or ()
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
            is_data = node[0] in ("bytes", "bytearray", "ndarray", "numpy_scalar", "pickle")
            stack += node[-1:] if is_data else _below(node) or ()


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
        while tag_of(node) in ("state", "loader", "custom", "generator"):
            node = node[1 if node[0] == "loader" else -1]
        children = _children(node)
        if children:
            stack += [((*path, *keys), child) for keys, child in reversed(children)]
        else:
            yield Leaf(path, *_summary(node, where))


def _children(node: Node) -> list[tuple[tuple[str, ...], Node]]:
    tag = tag_of(node)
    if tag in SEQUENCES:
        return [((str(at),), child) for at, child in enumerate(node[1])]
    if tag in MAPPINGS or tag in ("rng", "sparse"):
        return [((label(key),), child) for key, child in pairs(node[3 if tag == "sparse" else 1])]
    if tag != "optimizer":
        return []
    found: list[tuple[tuple[str, ...], Node]] = [(("state", k), v) for k, v in node[2].items()]
    for at, (_, options) in enumerate(node[1]):
        found += [(("param_groups", str(at), key), child) for key, child in options.items()]
    return found + [((key,), child) for key, child in node[3].items()]


def _summary(node: Node, where: str) -> tuple[str, Any]:
    if type(node) is not list:
        return ("none" if node is None else type(node).__name__), node
    tag, last = node[0], node[-1]
    if _below(node) is not None:
        return tag, "empty"
    if tag in TEXTS:
        return tag, node[1] if type(last) is str else last[1]
    if tag in ("str", "tensor", "files", "per_rank"):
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
    """The bytes that stand in a tree as base64."""
    try:
        return base64.b64decode(text, validate=True)
    except ValueError:
        raise malformed(where, "it has bytes that are not base64") from None
