"""metrics.<sequence>.json: the metrics that one call added to a checkpoint after its commit."""

import os
import re
import time
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

import msgspec

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.manifest import encode_metrics, is_sealed, parse_json, seal

_NAME = re.compile(r"metrics\.(0|[1-9][0-9]{0,17})\.json")


class MetricsRecord(msgspec.Struct, frozen=True, kw_only=True):
    """One call of `set_metrics`. It is the same in every location, whatever its file's number."""

    #: The id of the checkpoint that it belongs to.
    id: str
    #: Random, and tells this call from all others.
    call: str
    #: Unix nanoseconds, but above every record that its writer saw. The highest wins.
    time: Annotated[int, msgspec.Meta(ge=0)]
    metrics: dict[str, float | Literal["nan", "inf", "-inf"]]


def new_record(
    checkpoint_id: str, metrics: dict[str, float], seen: Iterable[MetricsRecord]
) -> MetricsRecord:
    """A record that wins over all of `seen`, whatever their writers' clocks said."""
    moment = max([time.time_ns(), *(record.time + 1 for record in seen)])
    call = os.urandom(8).hex()
    return MetricsRecord(id=checkpoint_id, call=call, time=moment, metrics=encode_metrics(metrics))


def with_records(
    metrics: Mapping[str, float | str], records: Iterable[MetricsRecord]
) -> dict[str, float]:
    """A manifest's `metrics`, with the later calls over the earlier ones."""
    merged = dict(metrics)
    for record in sorted(records, key=lambda record: (record.time, record.call)):
        merged.update(record.metrics)
    return {name: float(value) for name, value in merged.items()}


def record_name(sequence: int) -> str:
    return f"metrics.{sequence}.json"


def sequence_of(name: str) -> int | None:
    """The number in a record's file name, or None if `name` is not one."""
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def record_names(files: Iterable[str]) -> frozenset[str]:
    """The records among the files of a checkpoint's folder."""
    return frozenset(filter(_NAME.fullmatch, files))


def encode_record(record: MetricsRecord) -> bytes:
    return seal(msgspec.json.encode(record)[1:] + b"\n")


def decode_record(data: bytes, path: str) -> MetricsRecord:
    if not is_sealed(data):
        raise CorruptCheckpointError(f"{path} fails its checksum")
    record: MetricsRecord = parse_json(data, MetricsRecord, path)
    return record
