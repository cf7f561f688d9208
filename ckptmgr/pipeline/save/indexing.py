"""Describes a save: each rank writes its own section, and rank 0 the index and the manifest."""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import datetime, timezone

import msgspec

from ckptmgr.distributed.collective import Collective
from ckptmgr.errors import CoordinationError
from ckptmgr.format import index, tree
from ckptmgr.format.features import FEATURES
from ckptmgr.format.files import FileRecord
from ckptmgr.format.index import Index, Piece, RankEntry, Section, TensorEntry
from ckptmgr.format.manifest import Manifest, encode_metrics
from ckptmgr.pipeline.save.agreement import Agreement
from ckptmgr.pipeline.save.commit import Commit, Committer
from ckptmgr.pipeline.save.labels import Labels
from ckptmgr.pipeline.save.layout import ShardLayout
from ckptmgr.pipeline.save.nan_sample import NanSample
from ckptmgr.pipeline.save.packing import Scope
from ckptmgr.state.records import Captured
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.io.sources import MemorySource


@dataclass(frozen=True)
class Save:
    """One save that is ready to be stored. `cleanup` unwinds once the collective has ended."""

    collective: Collective
    progress: Progress
    labels: Labels
    captured: Captured
    agreement: Agreement
    layout: ShardLayout
    cleanup: ExitStack
    sample: NanSample


class Contribution(msgspec.Struct, array_like=True):
    """What a rank reports once its files are durable. `shared` has only pieces and files.

    `requires` names the features that the rank's own section uses.
    """

    shared: Section
    entry: RankEntry
    requires: set[str]
    saw_nan: bool = False
    bytes_saved_by_compression: int = 0


def features_of(section: Section) -> set[str]:
    """The names of the features that a reader of `section` must know."""
    dtypes = {entry.dtype for entry in section.tensors.values()}
    names = {name for name, feature in FEATURES.items() if dtypes.intersection(feature.dtypes)}
    if any(record.is_compressed for record in section.files):
        names.add("zstd")
    by_tag = {tag: name for name, feature in FEATURES.items() for tag in feature.tags}
    for root in section.objects.values():
        # Searching a tree's JSON is far quicker than walking it, and rules out nearly every tree.
        text = msgspec.json.encode(root)
        if any(f'["{tag}"'.encode() in text for tag in by_tag):
            names.update(by_tag[node[0]] for node in tree.nodes(root) if node[0] in by_tag)
    return names


def write_section(committer: Committer, commit: Commit, save: Save) -> Contribution:
    """Index this rank's files. With several ranks, each writes its section to a file."""
    records = {record.name: record for record in commit.files}
    tensors = {
        t.name: TensorEntry(t.dtype, t.shape, [], placement=t.placement)
        for t in save.layout.tensors
        if t.per_rank
    }
    shared, own = Section(), Section(save.captured.per_rank, tensors)
    for shard in save.layout.shards:
        section = shared if shard.scope is Scope.EVERYWHERE else own
        number = len(section.files)
        section.files.append(records[shard.name])
        for item, start in zip(shard.items, shard.bounds, strict=False):
            piece = Piece(*item.box, number, start)
            if shard.scope is Scope.PER_RANK:
                own.tensors[item.name].pieces.append(piece)
            else:
                section.pieces.setdefault(item.name, []).append(piece)
    for file in save.agreement.files:
        (own if file.per_rank else shared).files.append(records[file.name])
    if own == Section():
        entry = RankEntry()
    elif save.collective.size == 1:
        entry = RankEntry(section=own)
    else:
        name = index.section_name(save.collective.rank)
        entry = RankEntry(file=_write(committer, commit, name, own))
    saved = sum(record.plain.size - record.size for record in records.values())
    commit.progress.count("saved_by_compression", saved)
    return Contribution(shared, entry, features_of(own), save.sample.saw_nan, saved)


def write_index(
    committer: Committer, commit: Commit, save: Save, contributions: Sequence[Contribution]
) -> Manifest:
    """On rank 0: join what the ranks reported, and return the manifest to publish."""
    if (plan := save.layout.plan) is None:
        raise CoordinationError("Only rank 0, which holds the plan, can write the index")
    tensors = {
        name: TensorEntry(
            spec.dtype,
            spec.shape,
            [],
            plan.tiling_of.get(name),
            index.REPLICATED if name in plan.indexed_by_rank else None,
        )
        for name, spec in plan.specs.items()
    }
    shared = Section(save.agreement.trees, tensors)
    for contribution in contributions:
        first = len(shared.files)
        shared.files += contribution.shared.files
        for name, pieces in contribution.shared.pieces.items():
            if first:
                pieces = [Piece(p.offset, p.shape, p.file + first, p.start) for p in pieces]
            tensors[name].pieces += pieces
    joined = Index(shared, [c.entry for c in contributions], plan.tilings, save.captured.is_list)
    requires = features_of(shared).union(*(c.requires for c in contributions))
    manifest = manifest_of(commit, save, _write(committer, commit, index.INDEX, joined), requires)
    return msgspec.structs.replace(
        manifest,
        saw_nan=any(c.saw_nan for c in contributions),
        bytes_saved_by_compression=sum(c.bytes_saved_by_compression for c in contributions),
    )


def manifest_of(commit: Commit, save: Save, record: FileRecord, requires: set[str]) -> Manifest:
    """`record` is that of the index. The publish raises `nbytes` to the sum over all ranks."""
    return Manifest(
        id=commit.checkpoint_id,
        step=save.labels.step,
        metrics=encode_metrics(save.labels.metrics),
        metadata=save.labels.metadata,
        created=datetime.now(timezone.utc),
        world_size=save.collective.size,
        nbytes=sum(commit.sizes.values()),
        index=record,
        requires=tuple(sorted(requires)),
    )


def _write(committer: Committer, commit: Commit, name: str, part: Index | Section) -> FileRecord:
    committer.write(commit, [MemorySource(name, index.encode(part))], reuse=False)
    return commit.files[-1]
