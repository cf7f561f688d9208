"""Cheap digests that show whether ranks which should hold the same values really do."""

import os
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path

import torch
from xxhash import xxh3_64, xxh3_64_digest

from ckptmgr.pipeline.memory import INTEGERS

DIGEST_SIZE = 8
# Tensors up to WHOLE elements are compared whole, and larger ones at SAMPLES places.
WHOLE = 4096
SAMPLES = 1024
_FILE_WINDOW = 1 << 16
_FILE_WINDOWS = 16


def tensor_digests(tensors: Sequence[torch.Tensor]) -> bytes:
    """One digest for each tensor, whatever its strides or device, with one wait for each device."""
    samples = [_sample(tensor.detach()) for tensor in tensors]
    digests = [b""] * len(samples)
    for device in {sample.device for sample in samples}:
        chosen = [i for i, sample in enumerate(samples) if sample.device == device]
        joined = torch.cat([samples[i] for i in chosen]).cpu().numpy().data
        at = 0
        for i in chosen:
            digests[i] = xxh3_64_digest(joined[at : (at := at + samples[i].numel())])
    return b"".join(digests)


def file_digest(path: Path) -> str:
    """A digest of a file's size and of up to 1 MiB of it, spread evenly."""
    size = os.path.getsize(path)
    digest = xxh3_64(b"%d" % size)
    with open(path, "rb") as file:
        for at in range(0, size, max(_FILE_WINDOW, size // _FILE_WINDOWS)):
            file.seek(at)
            digest.update(file.read(_FILE_WINDOW))
    return digest.hexdigest()


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    tensor = tensor.resolve_conj().resolve_neg()
    if tensor.dtype == torch.complex128:
        tensor = torch.view_as_real(tensor)
    bits = tensor.view(INTEGERS[tensor.element_size()])
    return torch.take(bits, _places(bits.numel(), bits.device)).view(torch.uint8)


@lru_cache(maxsize=256)
def _places(count: int, device: torch.device) -> torch.Tensor:
    if count <= WHOLE:
        return torch.arange(count, device=device)
    # One place in each stretch, at a varying distance, so that they do not all fall in one column.
    stretch = count // SAMPLES
    places = [i * count // SAMPLES + i * 7919 % stretch for i in range(SAMPLES)]
    return torch.tensor([*places, count - 1], device=device)
