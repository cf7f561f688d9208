"""Cuts the inner tensors of a subclass for another layout than the one that was saved.

A subclass does not say how its inner tensors relate to its elements. Their shapes show it: along
each dimension an inner tensor either grows with the shard, as codes and scales do, or stays as it
is, as a lookup table does. Then all shards must have the same values in it. Anything else raises.
"""

import itertools
from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from math import prod
from typing import Any, NamedTuple

import torch

from ckptmgr._compat import torchao
from ckptmgr.errors import StateMismatchError
from ckptmgr.format import tree
from ckptmgr.format.boxes import Box, Shape, intersect, slices, tiling_problem, whole
from ckptmgr.state.handlers.base import Decoder, Node
from ckptmgr.state.handlers.subclasses import nodes
from ckptmgr.state.load.deferred import Deferred
from ckptmgr.state.records import Target
from ckptmgr.state.tensors import PLAIN, same_bits


class Shard(NamedTuple):
    """A box of the whole tensor, and the `subclass` node that holds it."""

    box: Box
    node: Node


class Move(NamedTuple):
    """A box of a saved inner tensor goes from the offset `source` into `box` of the new one."""

    source: Shape
    box: Box


class CannotReshard(Exception):
    """The message says what stands in the way."""


def box_key(box: Box) -> str:
    """The key of a shard in a `subclass_shards` node, such as "0:64,0:128"."""
    return ",".join(f"{at}:{at + size}" for at, size in zip(*box, strict=True))


def shards_of(node: Node) -> list[Shard]:
    """Raises `ValueError` unless the shards make up the whole. An unsharded tensor is one shard."""
    if node[0] == "subclass":
        return [Shard(whole(tuple(node[2])), node)]
    shards = []
    for key, shard in node[3].items():
        ends = [tuple(map(int, span.split(":"))) for span in key.split(",")]
        box = tuple(start for start, _ in ends), tuple(stop - start for start, stop in ends)
        if tree.tag_of(shard) != "subclass" or tuple(shard[2]) != box[1]:
            raise ValueError(f"the shard {key!r} is no tensor of that shape")
        shards.append(Shard(box, shard))
    if problem := tiling_problem(whole(tuple(node[2])), [shard.box for shard in shards]):
        raise ValueError(problem)
    return shards


def refusal(decoder: Decoder, path: str, why: object) -> StateMismatchError:
    """The error for a `CannotReshard`."""
    return StateMismatchError(
        f"{decoder.where(path)} is a tensor subclass that cannot be resharded: {why}. "
        "Resume on the layout that saved it."
    )


class Resharding:
    """Plans the reads of one box, from the saved shards that overlap it."""

    def __init__(self, decoder: Decoder, shards: list[Shard], box: Box, path: str, cls: type):
        self._decoder, self._box, self._path, self._cls = decoder, box, path, cls
        self._shards = [shard for shard in shards if intersect(shard.box, box)]
        self._is_blockwise = torchao.is_blockwise_state(cls)
        if not self._shards:
            raise CannotReshard("the target has no elements")
        self._first = self._shards[0].node
        for _, node in self._shards:
            if node[3].keys() != self._first[3].keys():
                raise CannotReshard("its shards have different inner tensors")
            if any(tree.tag_of(part) != "tensor" for part in node[3].values()):
                raise CannotReshard("its inner tensors are not all dense")

    def into(self, live: Any) -> None:
        """Plan to fill the inner tensors of the local tensor `live`."""
        inner = nodes.flatten(live)[0]
        if inner.keys() != self._first[3].keys() or not PLAIN.issuperset(map(type, inner.values())):
            raise CannotReshard(f"the target has other inner tensors, {sorted(inner)}")
        for _, node in self._shards:
            contexts = (
                nodes.context_of(self._decoder, each, self._path, self._cls, live, live.device)
                for each in (node, nodes.with_shape(node, self._box[1]))
            )
            if not any(nodes.has_context(live, context) for context in contexts):
                raise CannotReshard("its context differs from the target's")
        for key, tensor in inner.items():
            self._decoder.tensors.check_usable(tensor, f"{self._path}/{key}")
        self._read({key: tensor.detach() for key, tensor in inner.items()}, is_live=True)

    def new(self, live: Any, device: torch.device) -> Deferred:
        """A new local tensor. `live` only lends its classes."""
        resized = [nodes.with_shape(node, self._box[1]) for _, node in self._shards]
        if not all(tree.same(node[4], resized[0][4]) for node in resized):
            raise CannotReshard("its shards have different contexts")
        build = nodes.builder(self._decoder, resized[0], self._path, live, device)
        tensors, inner = self._decoder.tensors, {}
        for key, (_, name, *_) in self._first[3].items():
            dtype = tensors.dtype(name, tensors.entry(name))
            inner[key] = torch.empty(self._new_shape(key), dtype=dtype, device=device)
        self._read(inner, is_live=False)
        return Deferred(lambda: build(inner))

    def _shapes(self, key: str) -> list[tuple[Shape, Shape]]:
        """For each shard its own shape, and that of one inner tensor."""
        entry = self._decoder.tensors.entry
        return [(box[1], entry(node[3][key][1]).shape) for box, node in self._shards]

    def _is_table(self, key: str) -> bool:
        return self._is_blockwise and key == torchao.LOOKUP_TABLE

    def _new_shape(self, key: str) -> Shape:
        shapes = self._shapes(key)
        outer, inner = shapes[0]
        if self._is_table(key) or not inner:
            return inner
        if all(outer == inner for outer, inner in shapes):
            return self._box[1]
        if self._is_blockwise and len(inner) == 1:
            return (_scaled(prod(self._box[1]), Fraction(inner[0], prod(outer)), key),)
        raise CannotReshard(f"it is not known how its inner tensor {key!r} follows its elements")

    def _read(self, inner: dict[str, torch.Tensor], *, is_live: bool) -> None:
        tensors = self._decoder.tensors
        # All moves first: after a `CannotReshard`, nothing must be left to read.
        planned = [(key, list(self._moves(key, tensor))) for key, tensor in inner.items()]
        for key, by_shard in planned:
            taken: set[Box] = set()
            for name, moves in by_shard:
                blocks = []
                for source, box in moves:
                    view = inner[key][slices(box, (0,) * len(source))] if source else inner[key]
                    if box not in taken:
                        taken.add(box)
                        blocks.append((source, view))
                        continue
                    spare = torch.empty(view.shape, dtype=view.dtype, device="cpu")
                    tensors.all.append(Target(name, tensors.rank, [(source, spare)], False))
                    tensors.finishers.append(partial(self._compare, key, view, spare))
                if blocks:
                    tensors.all.append(Target(name, tensors.rank, blocks, is_live))

    def _compare(self, key: str, view: torch.Tensor, spare: torch.Tensor) -> None:
        if not same_bits(view.cpu(), spare):
            why = f"its shards have different values in {key!r}, of which the target has only one"
            raise refusal(self._decoder, self._path, why)

    def _moves(self, key: str, tensor: torch.Tensor) -> Iterator[tuple[str, list[Move]]]:
        """For each shard, the name of its inner tensor and the moves that it takes."""
        tensors, shape = self._decoder.tensors, tuple(tensor.shape)
        shapes = [*self._shapes(key), (self._box[1], shape)]
        dims = {len(inner) for _, inner in shapes}
        is_fixed = all(inner == shape for _, inner in shapes)
        # With other cuts than into rows, a scale for each column would pass for a flat one.
        in_rows = len({outer[1:] for outer, _ in shapes}) == 1 and not any(
            any(box[0][1:]) for box in (self._box, *(shard.box for shard in self._shards))
        )
        for box, node in self._shards:
            name = node[3][key][1]
            if (dtype := tensors.dtype(name, tensors.entry(name))) != tensor.dtype:
                raise CannotReshard(f"{key!r} is {dtype}, and {tensor.dtype} in the target")
            if not tensor.numel() and is_fixed:
                continue
            if dims == {len(box[1])} and not self._is_table(key):
                yield name, [self._by_dimension(key, box, shapes)]
            elif is_fixed and (self._is_table(key) or not self._is_blockwise):
                yield name, [Move((0,) * len(shape), whole(shape))]
            elif dims == {1} and (self._is_blockwise or in_rows):
                yield name, list(self._flat(key, box, shapes))
            else:
                raise CannotReshard(f"{key!r} does not follow its elements")

    def _by_dimension(self, key: str, box: Box, shapes: list[tuple[Shape, Shape]]) -> Move:
        offset, sizes = intersect(box, self._box) or box
        spans = []
        for dim, (at, size) in enumerate(zip(offset, sizes, strict=True)):
            ratios = {Fraction(inner[dim], outer[dim]) for outer, inner in shapes}
            if len(ratios) == 1 and 0 not in ratios:
                counts = at - box[0][dim], at - self._box[0][dim], size
                spans.append([_scaled(count, min(ratios), key) for count in counts])
            elif len({inner[dim] for _, inner in shapes}) == 1:
                spans.append([0, 0, shapes[0][1][dim]])
            else:
                raise CannotReshard(f"{key!r} does not follow its elements")
        source, target, sizes = (tuple(span[at] for span in spans) for at in range(3))
        return Move(source, (target, sizes))

    def _flat(self, key: str, box: Box, shapes: list[tuple[Shape, Shape]]) -> Iterator[Move]:
        """For an inner tensor that follows the flattened shard: a move for each run."""
        ratios = {Fraction(inner[0], prod(outer)) for outer, inner in shapes}
        if len(ratios) > 1 or 0 in ratios:
            raise CannotReshard(f"{key!r} has blocks of another size than in the target")
        (ratio,), (offset, sizes) = ratios, intersect(box, self._box) or box
        last = len(sizes) - 1
        while last and sizes[last] == box[1][last] == self._box[1][last]:
            last -= 1
        length = _scaled(prod(sizes[last:]), ratio, key)
        leading = (range(at, at + size) for at, size in zip(offset[:last], sizes, strict=False))
        for index in itertools.product(*leading):
            source, target = (
                _scaled(_position((*index, *offset[last:]), each), ratio, key)
                for each in (box, self._box)
            )
            yield Move((source,), ((target,), (length,)))


def _position(index: Shape, box: Box) -> int:
    """Where an element of the whole lies within the flattened box."""
    position = 0
    for at, start, size in zip(index, *box, strict=True):
        position = position * size + at - start
    return position


def _scaled(count: int, ratio: Fraction, key: str) -> int:
    if (scaled := count * ratio).denominator != 1:
        raise CannotReshard(f"the new shards cut through the blocks that {key!r} describes")
    return int(scaled)
