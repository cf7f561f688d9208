"""Each rank's report of mismatches, and the check of all reports against `strict`."""

import logging
import operator
from collections.abc import Iterable, Sequence
from typing import Any, TypedDict

from ckptmgr.errors import ConfigError, StateMismatchError, listed
from ckptmgr.format.tree import object_key, object_name
from ckptmgr.state.load.bases import differing

logger = logging.getLogger(__name__)

_UNTRAINED = ", which this optimizer does not train"
_OTHER_BASE = ", so this is not the base that it was trained on"
_RENAME = "To start a new run from a model with other names, use restore with rename."

Strict = bool | Iterable[str | int]
#: The end of a problem that `strict=False` would not help with.
NONE_MATCH = ", and as no key matches, nothing was loaded into it"


class Keys(TypedDict):
    """How the keys of a module, or the parameters of an optimizer, matched on one rank."""

    owner: str
    path: str
    noun: str
    matched: bool
    #: Here, but not in the checkpoint.
    missing: list[str]
    #: In the checkpoint, but not here. Another rank may have them.
    extra: list[str]


class Report(TypedDict):
    """JSON. Objects are named by their keys in the index."""

    owners: list[str]
    keys: dict[str, Keys]
    #: Pairs of an object and a mismatch that counts whatever the other ranks report.
    problems: list[list[str]]
    #: If the checkpoint has none of this rank's objects, the names that it has instead.
    instead: str | None
    #: Key paths for the `ResumeReport`, beyond those in `keys`.
    missing: list[str]
    unexpected: list[str]
    resized: list[str]
    #: The prefixes in `rename` that lead to nothing on this rank.
    unmatched: list[str]
    #: The checks of `bases.differing`.
    bases: list[list[Any]]


def new_report() -> Report:
    """The report of a rank on which everything matches."""
    return Report(
        owners=[],
        keys={},
        problems=[],
        instead=None,
        missing=[],
        unexpected=[],
        resized=[],
        unmatched=[],
        bases=[],
    )


def names_in(names: Any) -> list[str] | None:
    """One object name or several, as a list. Integers are positions. None for other input."""
    try:
        several = [names] if isinstance(names, str) else list(names)
        if any(isinstance(name, bool) for name in several):
            return None
        spelled = [name if isinstance(name, str) else str(operator.index(name)) for name in several]
    except TypeError:
        return None
    return list(dict.fromkeys(spelled))


def strict_names(strict: Strict) -> list[str] | None:
    """The objects that `strict` names, or None for all. Raises `ConfigError`."""
    if isinstance(strict, bool):
        return None if strict else []
    # An iterator is used up by the first checkpoint that a resume tries.
    names = (
        names_in(strict) if isinstance(strict, Iterable) and iter(strict) is not strict else None
    )
    if names is None:
        raise ConfigError(f"strict must be a bool or a list of names of objects, not {strict!r}.")
    return names


def judge(reports: Sequence[Report], *, strict: Strict, path: str) -> None:
    """Raise `StateMismatchError` for mismatches over all ranks, or warn where `strict` allows."""
    owners = {owner for report in reports for owner in report["owners"]}
    names = strict_names(strict)
    if unknown := [name for name in names or () if object_key(name) not in owners]:
        raise ConfigError(
            f"strict names {listed(unknown)}, but objs has only "
            f"{listed(sorted(map(object_name, owners)))}."
        )
    if unmatched := _on_all([report["unmatched"] for report in reports]):
        raise ConfigError(
            f"rename has {listed(unmatched)}, which matches nothing that it could apply to in objs "
            f"or in {path}. Nothing was changed. `ckptmgr show` lists the key paths."
        )
    instead = [report["instead"] for report in reports]
    if owners and None not in instead:
        _judge_no_match(sorted(map(object_name, owners)), str(instead[0]), names != [], path)
        return
    problems = [(owner, text) for report in reports for owner, text in report["problems"]]
    for (owner, at), keys in differing(c for report in reports for c in report["bases"]).items():
        problems.append((owner, f"{at!r} has other values at {listed(keys, 3)}{_OTHER_BASE}"))
    for ranks in _by_place(reports):
        problems += [(ranks[0]["owner"], text) for text in _key_problems(ranks, path)]
    _enforce(problems, names, path, "Nothing was changed.")


def judge_loaded(reports: Sequence[Report], *, strict: Strict, path: str) -> dict[str, list[str]]:
    """As `judge`, for the problems that show only once the objects have their state.

    Returns the fields of the `ResumeReport`.
    """
    problems = [(owner, text) for report in reports for owner, text in report["problems"]]
    _enforce(problems, strict_names(strict), path, "That showed only after loading.")
    found: dict[str, list[str]] = {"missing": [], "unexpected": [], "resized": []}
    for ranks in _by_place(reports):
        start = ranks[0]["path"] + ("/state/" if ranks[0]["noun"] == "parameters" else "/")
        found["missing"] += [start + key for keys in ranks for key in keys["missing"]]
        found["unexpected"] += [start + key for key in _on_all([keys["extra"] for keys in ranks])]
    for (_, at), others in differing(c for report in reports for c in report["bases"]).items():
        found["missing"] += [f"{at}/{key}" for key in others]
    for report in reports:
        found["missing"] += report["missing"]
        found["unexpected"] += report["unexpected"]
        found["resized"] += report["resized"]
    return {name: list(dict.fromkeys(paths)) for name, paths in found.items()}


def _by_place(reports: Sequence[Report]) -> list[list[Keys]]:
    by_place: dict[str, list[Keys]] = {}
    for report in reports:
        for place, keys in report["keys"].items():
            by_place.setdefault(place, []).append(keys)
    return list(by_place.values())


def _on_all(ranks: Sequence[list[str]]) -> list[str]:
    common = set(ranks[0]).intersection(*ranks[1:]) if ranks else set()
    return [name for own in ranks[:1] for name in own if name in common]


def _judge_no_match(wanted: list[str], saved: str, is_strict: bool, path: str) -> None:
    text = f"{path} has no object {listed(wanted)}: it has {saved}"
    if is_strict:
        raise StateMismatchError(
            f"{text}. Nothing was changed. Pass the objects under the names that they were saved "
            f"with, and check that this is the right run. {_RENAME}"
        )
    logger.warning("%s. So nothing was loaded, and the objects are as they were", text)


def _enforce(
    problems: Sequence[tuple[str, str]], names: list[str] | None, path: str, state: str
) -> None:
    problems = list(dict.fromkeys(problems))
    if fatal := [text for owner, text in problems if names is None or object_name(owner) in names]:
        advice = "Pass strict=False, or the names to be strict about, to load what does match."
        if any("missing in the checkpoint" in text for text in fatal):
            advice += f" {_RENAME}"
        if any(text.endswith(_OTHER_BASE) for text in fatal):
            advice = "The checkpoint does not hold the base: load that first, in the same dtype."
        elif any(text.endswith(NONE_MATCH) for text in fatal):
            advice = (
                "Check that it is the object that was saved, or map the saved keys to its own. "
                + _RENAME
            )
        elif any(text.endswith(_UNTRAINED) for text in fatal):
            advice = (
                "Give the optimizer those parameters before the resume, with add_param_group if "
                "they were added during the training."
            )
        raise StateMismatchError(
            f"The objects do not match {path}: {'; '.join(fatal[:10])}. {state} {advice}"
        )
    for _, text in problems:
        logger.warning("Resuming from %s, although %s", path, text)


def _key_problems(ranks: list[Keys], checkpoint: str) -> list[str]:
    path, noun = ranks[0]["path"], ranks[0]["noun"]
    missing = list(dict.fromkeys(key for keys in ranks for key in keys["missing"]))
    extra = _on_all([keys["extra"] for keys in ranks])
    if (missing or extra) and not any(keys["matched"] for keys in ranks):
        raise StateMismatchError(
            f"None of the {noun} of {path!r} is in {checkpoint}: it has {listed(missing, 3)}, and "
            f"the checkpoint has {listed(extra, 3)}. Check that it is the object that was saved. "
            + _RENAME
        )
    problems = []
    if missing:
        problems.append(
            f"{path!r} has {noun} that are missing in the checkpoint: {listed(missing)}"
        )
    if extra:
        effect = _UNTRAINED if noun == "parameters" else ""
        problems.append(f"the checkpoint has extra {noun} for {path!r}: {listed(extra)}{effect}")
    return problems
