"""Builds the index of a save: each rank its own section, and rank 0 the shared one."""

from collections.abc import Iterable, Mapping, Sequence

import msgspec

from ckptmgr.format import tree
from ckptmgr.format.features import FEATURES
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Index, Node, Piece, RankEntry, Section, TensorEntry
from ckptmgr.pipeline.save.packing import Scope, Shard
from ckptmgr.pipeline.save.plan import SavePlan
from ckptmgr.state.records import LocalTensor


class Contribution(msgspec.Struct, array_like=True):
    """What a rank reports once its files are durable. `shared` has only pieces and files.

    `requires` names the features that the rank's own section uses.
    """

    shared: Section
    entry: RankEntry
    sizes: dict[str, int]
    requires: set[str]


def features_of(section: Section) -> set[str]:
    """The names of the features that a reader of `section` must know."""
    dtypes = {entry.dtype for entry in section.tensors.values()}
    names = {name for name, feature in FEATURES.items() if dtypes.intersection(feature.dtypes)}
    by_tag = {tag: name for name, feature in FEATURES.items() for tag in feature.tags}
    for root in section.objects.values():
        # Searching a tree's JSON is far quicker than walking it, and rules out nearly every tree.
        text = msgspec.json.encode(root)
        if any(f'["{tag}"'.encode() in text for tag in by_tag):
            names.update(by_tag[node[0]] for node in tree.nodes(root) if node[0] in by_tag)
    return names


def split_sections(
    shards: Sequence[Shard],
    tensors: Iterable[LocalTensor],
    own_trees: dict[str, Node],
    user_files: Mapping[str, bool],
    records: Mapping[str, FileRecord],
) -> tuple[Section, Section]:
    """This rank's part of the shared section, and its own. `user_files` says which are its own."""
    shared = Section()
    own = Section(
        own_trees, {t.name: TensorEntry(t.dtype, t.shape, []) for t in tensors if t.per_rank}
    )
    for shard in shards:
        section = shared if shard.scope is Scope.EVERYWHERE else own
        number = len(section.files)
        section.files.append(records[shard.name])
        for item, start in zip(shard.items, shard.bounds, strict=False):
            piece = Piece(*item.box, number, start)
            if shard.scope is Scope.PER_RANK:
                own.tensors[item.name].pieces.append(piece)
            else:
                section.pieces.setdefault(item.name, []).append(piece)
    for name, is_own in user_files.items():
        (own if is_own else shared).files.append(records[name])
    return shared, own


def build_index(
    plan: SavePlan, trees: dict[str, Node], is_list: bool, contributions: Sequence[Contribution]
) -> Index:
    """Join what the ranks reported."""
    tensors = {
        name: TensorEntry(spec.dtype, spec.shape, [], plan.tiling_of.get(name))
        for name, spec in plan.specs.items()
    }
    files: list[FileRecord] = []
    for contribution in contributions:
        first = len(files)
        files += contribution.shared.files
        for name, pieces in contribution.shared.pieces.items():
            if first:
                pieces = [Piece(p.offset, p.shape, p.file + first, p.start) for p in pieces]
            tensors[name].pieces += pieces
    ranks = [contribution.entry for contribution in contributions]
    return Index(Section(trees, tensors, files=files), ranks, plan.tilings, is_list)
