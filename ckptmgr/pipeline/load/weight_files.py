"""The tensors within user files that `save_pretrained` wrote, as if the index listed them.

A safetensors file lays a tensor out as a shard does, so each is one piece of that file, and is read
and verified like any other. Only its header has to be read first.
"""

import re
from collections.abc import Sequence

from ckptmgr.errors import CorruptCheckpointError, UnsupportedTypeError
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Piece, TensorEntry
from ckptmgr.format.safetensors_header import NAMES, read_header
from ckptmgr.storage.io.reader import Reader

# In the order in which they are looked for.
_WEIGHTS = (r"model", r"model-\d+-of-\d+", r"adapter_model")
_SUFFIX = ".safetensors"


def weight_files(records: Sequence[FileRecord], prefix: str) -> list[FileRecord]:
    """Those of an object's files that hold its weights."""
    for stem in _WEIGHTS:
        name = re.compile(re.escape(prefix) + stem + re.escape(_SUFFIX))
        if found := [record for record in records if name.fullmatch(record.name)]:
            return found
    return []


def tensor_name(record: FileRecord, key: str) -> str:
    return f"{record.name}#{key}"


def split_name(name: str) -> tuple[str, str]:
    """The file and the key in a `tensor_name`."""
    stem, _, key = name.partition(f"{_SUFFIX}#")
    return stem + _SUFFIX, key


def read_entries(reader: Reader, record: FileRecord, number: int) -> dict[str, TensorEntry]:
    """By key, the tensors of a section's file `number`. Empty if it cannot be read that way."""
    damage: list[CorruptCheckpointError] = []

    def read(start: int, stop: int) -> bytes:
        try:
            return reader.read_bytes(record, start, stop)
        except CorruptCheckpointError as error:
            damage.append(error)
            raise

    try:
        header = read_header(read, record.size, record.name)
    except (CorruptCheckpointError, UnsupportedTypeError):
        if damage:
            raise
        return {}  # The file is as it was saved, so this is no damage to the checkpoint.
    entries = {}
    for key, entry in header.entries.items():
        dtype, shape = NAMES[entry.dtype], tuple(entry.shape)
        start = header.start + entry.data_offsets[0]
        if start % ITEMSIZE[dtype]:  # An element could then lie across two blocks.
            return {}
        pieces = [] if 0 in shape else [Piece((0,) * len(shape), shape, number, start)]
        entries[key] = TensorEntry(dtype, shape, pieces)
    return entries
