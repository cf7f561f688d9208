"""The order in which an import of many sources saves them. A resume takes the last."""

import re
from collections.abc import Sequence

from ckptmgr.convert.shards import is_shard
from ckptmgr.errors import ConfigError

_STEP = re.compile(r"(?:(?<![a-z])(?:steps?|iter|iteration)[-_=]?|^checkpoint-)([0-9]{1,18})", re.I)
_NUMBER = re.compile(r"[0-9]+")


def order_by_step(urls: Sequence[str], steps: Sequence[int | None]) -> list[tuple[int, int | None]]:
    """Each source's position and step, the earliest first. `steps` are those that they hold.

    A source that holds none has the step in its name. If none has a step, names that differ in
    one number alone, such as `epoch_9.pt` and `epoch_10.pt`, give the order and no step.
    """
    names = [url.rstrip("/").rpartition("/")[2] for url in urls]
    if shards := [url for url, name in zip(urls, names, strict=True) if is_shard(name)]:
        raise ConfigError(
            f"{shards[0]} is a part of one checkpoint, and each source would become a checkpoint "
            "of its own. Nothing was imported. Name the folder that holds the shards"
        )
    steps = [_in_name(n) if step is None else step for n, step in zip(names, steps, strict=True)]
    keys = [step for step in steps if step is not None] or _counted(names)
    if len(keys) < len(urls):
        raise ConfigError(
            f"Cannot order the sources: {urls[steps.index(None)]} has no step, in it or in its "
            "name. Nothing was imported. Import them one by one, the oldest first"
        )
    return [(at, steps[at]) for at in sorted(range(len(urls)), key=keys.__getitem__)]


def _in_name(name: str) -> int | None:
    found = _STEP.findall(name)
    return int(found[0]) if len(found) == 1 else None


def _counted(names: Sequence[str]) -> list[int]:
    """The one whole number in which the names differ. Empty if they differ otherwise."""
    shapes = {_NUMBER.sub("0", name) for name in names}
    if len(shapes) > 1 or "0.0" in shapes.pop():  # A fraction is a metric, such as the loss.
        return []
    columns = zip(*(map(int, _NUMBER.findall(name)) for name in names), strict=True)
    varying = [list(column) for column in columns if len(set(column)) > 1]
    return varying[0] if len(varying) == 1 and len(set(varying[0])) == len(names) else []
