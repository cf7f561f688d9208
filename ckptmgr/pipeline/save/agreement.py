"""What the ranks settle before a save writes anything: step, trees, user files and layout."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from ckptmgr.distributed.collective import Collective
from ckptmgr.distributed.rendezvous import name_ranks
from ckptmgr.errors import CoordinationError, StateMismatchError
from ckptmgr.format.index import Node
from ckptmgr.pipeline.save.fingerprint import file_digest
from ckptmgr.pipeline.save.layout import Planner, ShardLayout
from ckptmgr.pipeline.save.plan import GlobalPlan
from ckptmgr.pipeline.save.unsynced import separate_unsynced
from ckptmgr.state.records import Captured, LocalFile
from ckptmgr.state.save.merge import merge_trees

logger = logging.getLogger(__name__)

_Shared = tuple[dict[str, Node], dict[str, str], bool]
# The writer of each shared file, whether tensors must first be separated, and a new plan.
_Settled = tuple[dict[str, int], bool, GlobalPlan | None]


@dataclass(frozen=True)
class Agreement:
    """`trees` is the union over all ranks, on rank 0. `files` are those that this rank writes."""

    trees: dict[str, Node]
    files: list[LocalFile]


def agree(
    collective: Collective, captured: Captured, planner: Planner, tag_validation: str
) -> tuple[Agreement, ShardLayout]:
    """Raise on every rank if the ranks differ where they should not."""
    if collective.size == 1:
        layout = planner.lay_out(collective, captured.tensors)
        return Agreement(captured.shared, captured.files), layout
    digests = {file.name: file_digest(file.path) for file in captured.files if not file.per_rank}
    may_differ = any(tensor.may_differ for tensor in captured.tensors)
    variants = collective.gather_distinct((captured.shared, digests, may_differ), _Shared)
    proposal = planner.propose(collective, captured.tensors)
    trees: dict[str, Node] = {}

    def settle() -> _Settled:
        _validate_steps(collective.steps, tag_validation)
        trees.update(merge_trees([(ranks, shared[0]) for ranks, shared in variants]))
        writers = _file_writers([(ranks, shared[1]) for ranks, shared in variants])
        if any(shared[2] for _, shared in variants):
            return writers, True, None
        return writers, False, planner.judge(collective, proposal)

    writers, may_differ, new = collective.decide(settle, _Settled)
    if may_differ:
        separate_unsynced(collective, captured, trees)
        layout = planner.lay_out(collective, captured.tensors)
    else:
        layout = planner.finish(collective, proposal, new)
    files = [
        file for file in captured.files if file.per_rank or writers[file.name] == collective.rank
    ]
    return Agreement(trees, files), layout


def _validate_steps(steps: Sequence[int | None], mode: str) -> None:
    ranks_at: dict[int | None, list[int]] = {}
    for rank, step in enumerate(steps):
        ranks_at.setdefault(step, []).append(rank)
    if len(ranks_at) == 1 or mode == "ignore":
        return
    found = "; ".join(f"{step} on {name_ranks(ranks)}" for step, ranks in ranks_at.items())
    if mode == "fail":
        raise CoordinationError(
            f"The ranks passed different steps: {found}. Pass the same step, or set "
            "tag_validation to warn or ignore."
        )
    logger.warning("The ranks passed different steps: %s. The checkpoint gets rank 0's.", found)


def _file_writers(variants: Sequence[tuple[list[int], dict[str, str]]]) -> dict[str, int]:
    first: dict[str, tuple[list[int], str]] = {}
    for ranks, digests in variants:
        for name, digest in digests.items():
            holders, expected = first.setdefault(name, (ranks, digest))
            if digest != expected:
                raise StateMismatchError(
                    f"serialize wrote different bytes to {name!r} on {name_ranks(holders)} and on "
                    f"{name_ranks(ranks)}. Wrap the object in PerRank to keep each rank's files."
                )
    return {name: ranks[0] for name, (ranks, _) in first.items()}
