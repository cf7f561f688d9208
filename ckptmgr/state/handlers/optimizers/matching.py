"""Pairs an optimizer's saved parameters with its live ones."""

from collections.abc import Collection, Sequence

from ckptmgr.state.handlers.optimizers.nodes import is_unnamed


def match_parameters(
    live: Sequence[Sequence[Sequence[str]]],
    saved: Sequence[Sequence[str]],
    modules: Collection[str],
) -> tuple[list[str | None], list[str]]:
    """For each live parameter its saved name, or None; and the saved names that none has.

    `live` has, for each group and each parameter, its names: several if tied, none if no module
    in `objs` has it. `modules` are the key paths of those modules. Position decides only among
    parameters that cannot be matched by name, and only if both sides have equally many of them.
    """
    every = [name for group in saved for name in group]
    known = set(every)
    flat = [names for group in live for names in group]
    found = [next((name for name in names if name in known), None) for names in flat]
    taken = {name for names in flat for name in names}
    left = [name for name in every if name not in taken]
    if not left or None not in found:
        return found, left
    here = tuple(f"{path}/" for path in modules)
    there = tuple(start for start in here if any(name.startswith(start) for name in every))
    loose_saved = [name for name in left if is_unnamed(name) or not name.startswith(here)]
    loose_live = [
        at
        for at, names in enumerate(flat)
        if found[at] is None and not any(name.startswith(there) for name in names)
    ]
    # With no name at all to go by, the groups have to agree too, as torch demands.
    fits = any(found) or list(map(len, live)) == list(map(len, saved))
    if not fits or len(loose_live) != len(loose_saved):
        return found, left
    for at, name in zip(loose_live, loose_saved, strict=True):
        found[at] = name
    placed = set(loose_saved)
    return found, [name for name in left if name not in placed]
