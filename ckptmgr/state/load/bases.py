"""Joins the ranks' parts of the fingerprint of a base, and compares it with the saved one."""

from collections.abc import Iterable, Sequence
from typing import Any

from ckptmgr.format.boxes import Box, inside, tiling_problem, whole

MODULUS = 1 << 63

Fingerprint = list[Any]
"""`[dtype, shape, parts]`, each part `[offset, shape, sum]`, as in a `trainable` node."""


def joined(fingerprints: Sequence[Fingerprint]) -> Fingerprint | None:
    """The fingerprint of a whole tensor, or None if the parts disagree or do not make it up."""
    dtype, shape, _ = fingerprints[0]
    sums: dict[Box, int] = {}
    for each in fingerprints:
        if each[:2] != [dtype, shape]:
            return None
        for offset, size, total in each[2]:
            box = tuple(offset), tuple(size)
            if not inside(box, shape) or sums.setdefault(box, total) != total:
                return None
    if tiling_problem(whole(tuple(shape)), list(sums)):
        return None
    return [dtype, shape, [[[0] * len(shape), shape, sum(sums.values()) % MODULUS]]]


def differing(checks: Iterable[list[Any]]) -> dict[tuple[str, str], list[str]]:
    """By owner and module, the keys at which the live base is not the saved one.

    A check is `[owner, path, key, saved fingerprint, one rank's fingerprint or None]`.
    """
    by_key: dict[tuple[str, str, str], tuple[Fingerprint, list[Any]]] = {}
    for owner, path, key, saved, own in checks:
        by_key.setdefault((owner, path, key), (saved, []))[1].append(own)
    found: dict[tuple[str, str], list[str]] = {}
    for (owner, path, key), (saved, own) in by_key.items():
        if None in own or (live := joined(own)) is None or live != joined([saved]):
            found.setdefault((owner, path), []).append(key)
    return found
