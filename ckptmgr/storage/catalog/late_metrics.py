"""Reads the metrics that were added to a checkpoint after its commit."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.late_metrics import MetricsRecord, decode_record, record_names
from ckptmgr.format.manifest import MAX_MANIFEST
from ckptmgr.storage.catalog.replica import Replica


@dataclass(frozen=True)
class LateMetrics:
    """The records in one replica's folder."""

    #: Every file with a record's name. A prune withdraws if it finds others than it decided on.
    files: frozenset[str] = frozenset()
    #: The intact records of this checkpoint, by their call.
    records: Mapping[str, MetricsRecord] = field(default_factory=dict, hash=False)
    #: What is wrong with each of the damaged ones.
    problems: tuple[str, ...] = ()

    def missing_from(self, other: "LateMetrics") -> list[MetricsRecord]:
        return [record for call, record in self.records.items() if call not in other.records]


def read_late_metrics(replica: Replica, files: Iterable[str]) -> LateMetrics:
    """One request for each record among `files`, which is a listing of the replica's folder."""
    names, records, problems = record_names(files), {}, []
    for name in sorted(names, key=lambda name: (len(name), name)):
        try:
            data = replica.backend.read(replica.path(name), 0, MAX_MANIFEST)
            record = decode_record(data, f"{replica.url}/{name}")
        except FileNotFoundError:
            continue  # The checkpoint is being removed.
        except CorruptCheckpointError as error:
            problems.append(str(error))
            continue
        # The first release's prune leaves records behind, and a copy may fill that folder again.
        if record.id == replica.manifest.id:
            records[record.call] = record
    return LateMetrics(names, records, tuple(problems))
