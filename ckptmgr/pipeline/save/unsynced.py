"""Saves what DDP was told to ignore for each rank, wherever the ranks differ in it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import torch
from xxhash import xxh3_128

from ckptmgr.distributed.collective import Collective
from ckptmgr.format import tree
from ckptmgr.format.index import Node
from ckptmgr.pipeline.save.fingerprint import DIGEST_SIZE, tensor_digests
from ckptmgr.state.records import Captured, LocalTensor

_CHUNK = 16 << 20
_Digests = dict[str, tuple[str, tuple[int, ...], bytes, str | None]]


def separate_unsynced(collective: Collective, captured: Captured, trees: dict[str, Node]) -> None:
    """Collective. Move the differing tensors to the ranks' sections, and mark them in `trees`."""
    tensors = [tensor for tensor in captured.tensors if tensor.may_differ]
    samples = tensor_digests([tensor.blocks[0][1] for tensor in tensors])
    digests = [samples[at : at + DIGEST_SIZE] for at in range(0, len(samples), DIGEST_SIZE)]
    differing, alike = _compare(collective, tensors, digests)
    # Samples miss the few rows in which two embedding tables differ.
    tensors = [replace(tensor, state_of=None) for tensor in tensors if tensor.name in alike]
    differing |= _compare(collective, tensors, list(map(_whole_digest, tensors)))[0]
    for tensor in captured.tensors:
        if tensor.name in differing and not tensor.per_rank:
            tensor.per_rank = True
            captured.per_rank[tensor.name] = ["tensor", tensor.name]
    for node in [node for root in trees.values() for node in tree.nodes(root)] if differing else ():
        if node[0] == "tensor" and node[1] in differing:
            node[:] = ["unsynced", ["per_rank", node[1]]]


def _compare(
    collective: Collective, tensors: Sequence[LocalTensor], digests: Sequence[bytes]
) -> tuple[set[str], set[str]]:
    """The names in which the ranks differ, and the others that several ranks hold."""
    pairs = zip(tensors, digests, strict=True)
    own = {t.name: (t.dtype, t.shape, digest, t.state_of) for t, digest in pairs}
    ranks = collective.gather(own, _Digests)

    def decide() -> tuple[set[str], set[str]]:
        holders = Counter(name for held in ranks for name in held)
        distinct = {item for held in ranks for item in held.items()}
        values = Counter(name for name, _ in distinct)
        differing = {name for name, count in values.items() if count > 1}
        # An expert that got no gradient on a rank has no state there, and must not get another's.
        differing.update(
            name
            for name, (*_, parameter) in distinct
            if parameter is not None and holders[name] < holders.get(parameter, len(ranks))
        )
        return differing, {name for name, count in holders.items() if count > 1} - differing

    return collective.decide(decide, tuple[set[str], set[str]])


def _whole_digest(tensor: LocalTensor) -> bytes:
    digest, rows = xxh3_128(), torch.atleast_1d(tensor.blocks[0][1].detach())
    for chunk in rows.split(max(_CHUNK // rows[0].nbytes, 1)):
        on_host = torch.empty(chunk.shape, dtype=chunk.dtype, device="cpu").copy_(chunk)
        digest.update(on_host.view(-1).view(torch.uint8).numpy().data)
    return digest.digest()
