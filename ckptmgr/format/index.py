"""index.json: the typed trees, and where the bytes of each tensor are.

What every rank needs is in the shared section. What only some ranks need is in the section
of the rank that wrote it, so that a resume opens few sections however many ranks there are.
"""

from math import prod
from typing import Any

import msgspec

from ckptmgr.errors import CorruptCheckpointError
from ckptmgr.format.boxes import Shape, inside
from ckptmgr.format.dtypes import ITEMSIZE
from ckptmgr.format.features import unsupported
from ckptmgr.format.files import FileRecord, check_record
from ckptmgr.format.manifest import MANIFEST, Manifest, check_index_record, parse_json

INDEX = "index.json"
REPLICATED = "replicated"
MAX_DIMS = 64
MAX_EXTENT = 1 << 62
# Levels of containers within one object. The JSON of a tree is up to three times as deep.
MAX_DEPTH = 100

Node = Any
"""A typed tree, as JSON. `ckptmgr.format.tree` has its grammar."""


class Piece(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A box of a tensor, row-major, from byte `start` of the section's file number `file`."""

    offset: Shape
    shape: Shape
    file: int
    start: int


class Tile(msgspec.Struct, array_like=True, frozen=True, gc=False):
    """A box of a sharded tensor, and the rank in whose section its pieces are."""

    offset: Shape
    shape: Shape
    rank: int


class TensorEntry(msgspec.Struct, array_like=True, gc=False, omit_defaults=True):
    """A tensor. `tiling` numbers its entry in `Index.tilings` if ranks' sections hold pieces.

    `placement` says of which distributed tensor a rank's own tensor was which part.
    It is `REPLICATED` for a tensor that has a tiling although every rank held all of it.
    """

    dtype: str
    shape: Shape
    pieces: list[Piece]
    tiling: int | None = None
    placement: str | None = None

    @property
    def replicated(self) -> bool:
        return self.placement == REPLICATED


class Section(msgspec.Struct, omit_defaults=True):
    """Trees and tensors, and the files that hold their bytes.

    In a rank's section, `objects` and `tensors` are that rank's own, and `pieces` belong to
    tensors of the shared section.
    """

    objects: dict[str, Node] = {}
    tensors: dict[str, TensorEntry] = {}
    pieces: dict[str, list[Piece]] = {}
    files: list[FileRecord] = []


class RankEntry(msgspec.Struct, omit_defaults=True):
    """A rank's section: inline, in a file of its own, or neither if it is empty."""

    section: Section | None = None
    file: FileRecord | None = None


class Index(msgspec.Struct):
    """All of index.json. `is_list` says that the objects were a list, named by position."""

    shared: Section
    ranks: list[RankEntry]
    tilings: list[list[Tile]] = []
    is_list: bool = False


def section_name(rank: int) -> str:
    """The name of the file that holds a rank's section."""
    return f"index.{rank:05d}.json"


def encode(record: Index | Section) -> bytes:
    """The bytes of an index file."""
    return msgspec.json.encode(record)


def decode_index(data: bytes, manifest: Manifest, where: str) -> Index:
    """Parse and check the verified bytes of index.json of the checkpoint folder `where`."""
    path = f"{where}/{manifest.index.name}"
    index: Index = parse_json(data, Index, path)
    if len(index.ranks) != manifest.world_size:
        raise _bad(path, f"it lists {len(index.ranks)} ranks of {manifest.world_size}")
    names = index.shared.objects.keys()
    if index.is_list and names != set(map(str, range(len(names)))):
        raise _bad(path, "the names of a list's objects are not its positions")
    _check_section(index.shared, index, path)
    _check_tilings(index, path)
    for entry in index.ranks:
        if entry.file is not None:
            check_index_record(entry.file, path)
            _check_name(entry.file, path)
            if entry.section is not None:
                raise _bad(path, "a rank's section stands both in place and in a file")
        if entry.section is not None:
            _check_section(entry.section, index, path)
    return index


def decode_section(data: bytes, index: Index, path: str) -> Section:
    """Parse and check the verified bytes of a rank's section."""
    section: Section = parse_json(data, Section, path)
    _check_section(section, index, path)
    return section


def _check_name(record: FileRecord, path: str) -> None:
    # Copying a file with such a name would publish, pin or remove the checkpoint.
    if record.name.partition("/")[0] in (MANIFEST, INDEX, "pinned", "remove", "claim.json"):
        raise _bad(path, f"it lists a file under the reserved name {record.name!r}")


def _check_section(section: Section, index: Index, path: str) -> None:
    for record in section.files:
        check_record(record, path)
        _check_name(record, path)
    if len({record.name for record in section.files}) != len(section.files):
        raise _bad(path, "it lists a file twice")
    sizes = [record.plain.size for record in section.files]
    stored = sum(
        _check_tensor(name, entry, sizes, section is index.shared, path)
        for name, entry in section.tensors.items()
    )
    for name, pieces in section.pieces.items():
        if name not in index.shared.tensors:
            raise _bad(path, f"it has pieces of the unknown tensor {name!r}")
        if index.shared.tensors[name].tiling is None:
            raise _bad(path, f"a rank has pieces of tensor {name!r}, which has no tiling")
        stored += _check_pieces(name, index.shared.tensors[name], pieces, sizes, path)
    # With this, no tensor can ask for more memory than the files hold.
    if stored > sum(sizes):
        raise _bad(path, "its pieces have more bytes than its files")


def _check_tensor(name: str, entry: TensorEntry, sizes: list[int], shared: bool, path: str) -> int:
    shape = entry.shape
    if entry.dtype not in ITEMSIZE:
        raise unsupported(f"Tensor {name!r} in {path}", f"has the dtype {entry.dtype[:50]!r}")
    if len(shape) > MAX_DIMS or min(shape, default=0) < 0 or prod(filter(None, shape)) > MAX_EXTENT:
        raise _bad(path, f"tensor {name!r} has an impossible shape")
    stored = _check_pieces(name, entry, entry.pieces, sizes, path)
    if entry.tiling is None and stored != prod(shape) * ITEMSIZE[entry.dtype]:
        raise _bad(path, f"the pieces of tensor {name!r} do not add up to its shape")
    if entry.tiling is not None and not shared:
        raise _bad(path, f"tensor {name!r} belongs to one rank, but has a tiling")
    return stored


def _check_pieces(
    name: str, entry: TensorEntry, pieces: list[Piece], sizes: list[int], path: str
) -> int:
    itemsize = ITEMSIZE[entry.dtype]
    stored = 0
    for piece in pieces:
        is_whole = piece.shape == entry.shape and piece.offset == (0,) * len(entry.shape)
        if not is_whole and not inside((piece.offset, piece.shape), entry.shape):
            raise _bad(path, f"a piece of tensor {name!r} lies outside it")
        nbytes = prod(piece.shape) * itemsize
        if not 0 <= piece.file < len(sizes) or not 0 <= piece.start <= sizes[piece.file] - nbytes:
            raise _bad(path, f"a piece of tensor {name!r} lies outside its file")
        if piece.start % itemsize:
            raise _bad(path, f"a piece of tensor {name!r} is not aligned to its elements")
        stored += nbytes
    return stored


def _check_tilings(index: Index, path: str) -> None:
    checked = set()
    for name, entry in index.shared.tensors.items():
        if entry.tiling is None or (entry.tiling, entry.shape) in checked:
            continue
        if not 0 <= entry.tiling < len(index.tilings):
            raise _bad(path, f"tensor {name!r} names a tiling that is not there")
        for tile in index.tilings[entry.tiling]:
            is_inside = inside((tile.offset, tile.shape), entry.shape)
            if not is_inside or not 0 <= tile.rank < len(index.ranks):
                raise _bad(path, f"a tile of tensor {name!r} lies outside it, or names no rank")
        if sum(prod(tile.shape) for tile in index.tilings[entry.tiling]) < prod(entry.shape):
            raise _bad(path, f"the tiles of tensor {name!r} do not add up to its shape")
        checked.add((entry.tiling, entry.shape))


def _bad(path: str, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{path} is malformed: {problem}")
