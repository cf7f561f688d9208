"""The records that callers get back."""

import math
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ckptmgr.format.manifest import Manifest
from ckptmgr.format.report import ResumeReport


@dataclass(frozen=True, kw_only=True)
class Stats:
    """What one save or resume cost this process: seconds by phase, and bytes by where they went."""

    seconds: Mapping[str, float] = field(default_factory=dict, hash=False)
    bytes_written: int = 0
    bytes_uploaded: int = 0
    bytes_reused: int = 0
    bytes_read: int = 0
    bytes_downloaded: int = 0
    bytes_from_cache: int = 0
    bytes_saved_by_compression: int = 0
    bytes_from_peers: int = 0


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """One committed checkpoint. It is accepted wherever a number is.

    `stats` is set on the record that a save or a resume returns, and `report` on that of a resume
    or a restore. `saw_nan` is true if the save saw NaN in its sample of the parameters.
    """

    number: int
    id: str
    path: str
    step: int | None
    metrics: Mapping[str, float] = field(compare=False)
    metadata: Mapping[str, Any] = field(compare=False)
    created: datetime
    nbytes: int
    world_size: int
    pinned: bool = False
    stats: Stats | None = field(default=None, compare=False, repr=False)
    saw_nan: bool = False
    #: If a rollback made this checkpoint, the id of the save that it repeats.
    rollback_of: str | None = None
    #: By how much `nbytes` would be larger if no shard were compressed.
    bytes_saved_by_compression: int = 0
    report: ResumeReport | None = field(default=None, compare=False, repr=False)

    def to_json(self) -> dict[str, Any]:
        """The record as the command's `--json` prints it: a new dict that `json.dumps` takes.

        A metric that is NaN or infinite is None. What describes one call, as `stats`, is left out.
        """
        return {
            "number": self.number,
            "id": self.id,
            "path": self.path,
            "step": self.step,
            "metrics": {k: v if math.isfinite(v) else None for k, v in self.metrics.items()},
            "metadata": deepcopy(dict(self.metadata)),
            "created": self.created.isoformat(),
            "nbytes": self.nbytes,
            "world_size": self.world_size,
            "pinned": self.pinned,
            "saw_nan": self.saw_nan,
            "rollback_of": self.rollback_of,
            "bytes_saved_by_compression": self.bytes_saved_by_compression,
        }


def checkpoint_of(manifest: Manifest, number: int, path: str, pinned: bool = False) -> Checkpoint:
    """The caller's view of a manifest."""
    return Checkpoint(
        number=number,
        id=manifest.id,
        path=path,
        step=manifest.step,
        metrics={name: float(value) for name, value in manifest.metrics.items()},
        metadata=manifest.metadata,
        created=manifest.created,
        nbytes=manifest.nbytes,
        world_size=manifest.world_size,
        pinned=pinned,
        saw_nan=manifest.saw_nan,
        rollback_of=manifest.rollback_of,
        bytes_saved_by_compression=manifest.bytes_saved_by_compression,
    )
