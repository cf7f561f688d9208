"""Files named like `model-00001-of-00002.safetensors`, of which an import needs the whole set."""

import re
from collections.abc import Collection

from ckptmgr.errors import CheckpointNotFoundError

_SHARD = re.compile(r"(.*)-([0-9]{1,9})-of-([0-9]{1,9})(\.\w+)")


def is_shard(name: str) -> bool:
    """Whether the name says that the file is one of several."""
    return bool((match := _SHARD.fullmatch(name)) and int(match[3]) > 1)


def whole_set(name: str, names: Collection[str], url: str) -> list[str]:
    """The shards that belong with `name`, in order. Raises if the folder's `names` lack one."""
    if not (own := _SHARD.fullmatch(name)):
        return [name]
    matches = filter(None, map(_SHARD.fullmatch, names))
    found = {int(m[2]): m[0] for m in matches if m.group(1, 3, 4) == own.group(1, 3, 4)}
    first, count = 0 if 0 in found else 1, int(own[3])  # Some tools count from 0.
    for number in range(first, first + count):
        if number not in found:
            missing = f"{own[1]}-{number:0{len(own[2])}}-of-{own[3]}{own[4]}"
            raise CheckpointNotFoundError(
                f"{url} has {len(found)} of {count} shards, and lacks {missing}. Get the rest"
            )
    return [found[number] for number in sorted(found)]
