"""A stored checkpoint's trees and tensors, reading no more of its index than is asked for."""

from collections.abc import Iterable, Sequence
from math import prod

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.boxes import Box, intersect, tiling_problem, whole
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Node, Piece, Section, TensorEntry
from ckptmgr.pipeline.load import weight_files
from ckptmgr.storage.io.reader import Reader

# Untouched memory of this size costs nothing, and is never refused.
_TRUSTED_BYTES = 1 << 30

Overlap = tuple[FileRecord, Piece, Box]
"""A stored piece, its file, and the part of it that is wanted."""


class SavedCheckpoint:
    """`rank` is None for what is shared. `alone` says that no other rank reads along."""

    def __init__(self, reader: Reader, alone: bool = True) -> None:
        self.reader = reader
        self._alone = alone
        self._sized: set[str] = set()
        self._index = reader.index()
        self.path = reader.url
        self.world_size = reader.manifest.world_size
        self.is_list = self._index.is_list
        self._ranks_at: dict[tuple[int, Box], list[int]] = {}
        self._in_files: dict[tuple[str, int | None], dict[str, TensorEntry]] = {}

    def section(self, rank: int | None) -> Section:
        return self._index.shared if rank is None else self.reader.section(rank)

    def objects(self, rank: int | None) -> dict[str, Node]:
        return self.section(rank).objects

    def tensor(self, name: str, rank: int | None) -> TensorEntry:
        entry = self.section(rank).tensors.get(name)
        if entry is None:
            file, key = weight_files.split_name(name)
            entry = self._tensors_in(file, rank).get(key)
        if entry is None:
            raise self._malformed(f"it lacks the tensor {name!r}")
        if (nbytes := prod(entry.shape) * ITEMSIZE[entry.dtype]) > _TRUSTED_BYTES:
            self._check_size(name, rank, entry, nbytes)
        return entry

    def files_under(self, prefix: str, rank: int | None) -> list[FileRecord]:
        """The user files of one object."""
        return [record for record in self.section(rank).files if record.name.startswith(prefix)]

    def weights_under(self, prefix: str, rank: int | None) -> dict[str, Node]:
        """By key, the nodes of the tensors in an object's weight files. It reads their headers."""
        return {
            key: ["tensor", weight_files.tensor_name(record, key)]
            for record in weight_files.weight_files(self.files_under(prefix, rank), prefix)
            for key in self._tensors_in(record.name, rank)
        }

    def other_files_under(self, prefix: str, rank: int | None) -> list[FileRecord]:
        """The user files of one object, without those that `weights_under` gives as tensors."""
        records = self.files_under(prefix, rank)
        weights = weight_files.weight_files(records, prefix)
        return [r for r in records if r not in weights or not self._tensors_in(r.name, rank)]

    def holders(self, wanted: Iterable[tuple[TensorEntry, Box]]) -> list[int]:
        """The ranks whose sections `locate` will need for these boxes."""
        return sorted({rank for entry, box in wanted for rank in self._ranks(entry, box)})

    def locate(self, name: str, rank: int | None, entry: TensorEntry, box: Box) -> list[Overlap]:
        """The pieces that make up `box` of a tensor. Raises unless they cover it exactly once."""
        files = self.section(rank).files
        pieces = entry.pieces
        if entry.tiling is None and len(pieces) == 1 and (pieces[0].offset, pieces[0].shape) == box:
            return [(files[pieces[0].file], pieces[0], box)]
        found = _overlaps(files, pieces, box)
        for holder in self._ranks(entry, box):
            section = self.reader.section(holder)
            found += _overlaps(section.files, section.pieces.get(name, ()), box)
        if problem := tiling_problem(box, [part for _, _, part in found]):
            raise self._malformed(f"the pieces of {name!r} have {problem}")
        return found

    def _tensors_in(self, file: str, rank: int | None) -> dict[str, TensorEntry]:
        if (file, rank) not in self._in_files:
            found = [each for each in enumerate(self.section(rank).files) if each[1].name == file]
            if not found:
                return {}
            number, record = found[0]
            self._in_files[file, rank] = weight_files.read_entries(self.reader, record, number)
        return self._in_files[file, rank]

    def _check_size(self, name: str, rank: int | None, entry: TensorEntry, nbytes: int) -> None:
        """Memory is about to be sized by this entry, so the store must really have its bytes."""
        manifest = self.reader.manifest
        if nbytes > manifest.nbytes + manifest.bytes_saved_by_compression:
            raise self._malformed(f"the tensor {name!r} is larger than the whole checkpoint")
        # Among several ranks, each allocates its own part alone and opens few sections.
        if self._alone or entry.tiling is None or entry.replicated:
            found = self.locate(name, rank, entry, whole(entry.shape))
            records = {record.name: record for record, _, _ in found}
            if not self._sized.issuperset(records):
                self.reader.check_sizes(list(records.values()))
                self._sized.update(records)

    def _malformed(self, problem: str) -> CorruptCheckpointError:
        return CorruptCheckpointError(f"The index of {self.path} is malformed: {problem}")

    def _ranks(self, entry: TensorEntry, box: Box) -> list[int]:
        if entry.tiling is None:
            return []
        key = entry.tiling, box
        if key not in self._ranks_at:
            tiles = self._index.tilings[entry.tiling]
            self._ranks_at[key] = sorted(
                {tile.rank for tile in tiles if intersect((tile.offset, tile.shape), box)}
            )
        return self._ranks_at[key]


def _overlaps(files: Sequence[FileRecord], pieces: Sequence[Piece], box: Box) -> list[Overlap]:
    return [
        (files[piece.file], piece, part)
        for piece in pieces
        if (part := intersect((piece.offset, piece.shape), box)) is not None
    ]
