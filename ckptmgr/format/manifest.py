"""manifest.json: the small file whose presence makes a folder a checkpoint."""

import math
import re
from datetime import MAXYEAR, MINYEAR, datetime
from typing import Annotated, Any, Literal

import msgspec
from xxhash import xxh3_128_hexdigest

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.features import FEATURES, unsupported
from ckptmgr.format.files import FileRecord, check_record
from ckptmgr.format.history import History

FORMATS = (1, 2)
MANIFEST = "manifest.json"
#: The manifest in one node's part. Without `MANIFEST`, no version takes the folder for whole.
PART = "part.json"
MAX_MANIFEST = 16 << 20
MAX_INDEX = 1 << 30
MAX_WORLD = 1 << 20

# Every format starts like this, so a reader can tell a newer checkpoint from a damaged one.
_HEAD = re.compile(rb'\{"checksum":"([0-9a-f]{32})",')


class Manifest(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a listing needs to know of a checkpoint, and the record of its index.

    The format's number is not a field: it is 2 if the checkpoint `requires` a feature, else 1.
    """

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    step: int | None
    # JSON has no NaN or infinity, so those are stored by name.
    metrics: dict[str, float | Literal["nan", "inf", "-inf"]]
    metadata: dict[str, Any]
    created: Annotated[datetime, msgspec.Meta(tz=True)]
    world_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_WORLD)]
    nbytes: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)]
    index: FileRecord
    requires: tuple[str, ...] = ()
    history: History | None = None
    saw_nan: bool = False
    #: The id of the save whose files a rollback has committed again.
    rollback_of: str | None = None
    #: By how much `nbytes` would be larger if no shard were compressed.
    bytes_saved_by_compression: Annotated[int, msgspec.Meta(ge=0, le=1 << 62)] = 0


class _Version(msgspec.Struct):
    format: int
    requires: list[str] | None = None


def encode_metrics(metrics: dict[str, float]) -> dict[str, Any]:
    """Metrics as the manifest stores them. `float()` turns each back."""
    return {name: value if math.isfinite(value) else repr(value) for name, value in metrics.items()}


def encode_manifest(manifest: Manifest) -> bytes:
    """The bytes of manifest.json. Its first field is the checksum of all that follows."""
    rest = b'"format":%d,%s\n' % (2 if manifest.requires else 1, msgspec.json.encode(manifest)[1:])
    return seal(rest)


def seal(rest: bytes) -> bytes:
    """A JSON object that goes on with `rest`, and starts with the checksum of that."""
    return b'{"checksum":"%s",%s' % (xxh3_128_hexdigest(rest).encode(), rest)


def decode_manifest(data: bytes, where: str) -> Manifest:
    """Verify and parse the manifest of the checkpoint folder `where`."""
    path = f"{where}/{MANIFEST}"
    if len(data) > MAX_MANIFEST:
        raise CorruptCheckpointError(f"{path} is larger than the limit of {MAX_MANIFEST} bytes")
    header: _Version = parse_json(data, _Version, path)
    version = header.format
    # One flipped bit can turn the 1 into a 3. That is damage, and the checksum shows it.
    as_ours = (data.replace(b'"format":%d' % version, b'"format":%d' % n, 1) for n in FORMATS)
    if version > FORMATS[-1] and not any(map(is_sealed, as_ours)):
        raise unsupported(where, f"has format {version}")
    if not is_sealed(data):
        raise CorruptCheckpointError(f"{path} fails its checksum")
    if version not in FORMATS:
        raise CorruptCheckpointError(f"{path} names the format {version}, which does not exist")
    # Before the other fields are parsed, because a feature may change their form.
    if unknown := [name[:50] for name in header.requires or () if name not in FEATURES]:
        raise unsupported(where, f"requires {', '.join(map(repr, unknown[:10]))}")
    if version == 2 and header.requires is None:
        raise unsupported(where, "has a kind of format 2 without `requires`")
    manifest: Manifest = parse_json(data, Manifest, path)
    # In the first and the last year, a change of time zone can overflow.
    if not MINYEAR < manifest.created.year < MAXYEAR:
        raise CorruptCheckpointError(f"{path} has the impossible time {manifest.created}")
    check_index_record(manifest.index, path)
    return manifest


def check_index_record(record: FileRecord, where: str) -> None:
    """An index is read whole into memory, so its size has a limit."""
    check_record(record, where)
    if record.size > MAX_INDEX:
        raise CorruptCheckpointError(
            f"{where} names an index of {record.size} bytes, past the limit of {MAX_INDEX}"
        )


def parse_json(data: bytes, kind: type, path: str) -> Any:
    """Parse `data` as a record of type `kind`. Whatever is wrong with it counts as damage."""
    try:
        return msgspec.json.decode(data, type=kind)
    except RecursionError:
        raise CorruptCheckpointError(f"{path} is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CorruptCheckpointError(f"{path} is malformed: {error}") from None


def is_sealed(data: bytes) -> bool:
    head = _HEAD.match(data)
    return head is not None and head[1].decode() == xxh3_128_hexdigest(data[head.end() :])
