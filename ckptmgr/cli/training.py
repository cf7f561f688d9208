"""follow, score and rollback: the commands that act beside a training."""

from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.cli import pick
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.format.checkpoint import Checkpoint


def follow(
    store: opt.Store,
    path: opt.RunPath,
    after: Annotated[
        int | None, Option("--after", metavar="N", min=0, help="Only those numbered above N.")
    ] = None,
    unscored: Annotated[
        str | None, Option("--unscored", metavar="METRIC", help="Only those that lack METRIC.")
    ] = None,
    timeout: Annotated[
        str | None,
        Option("--timeout", metavar="TIME", help="End after TIME with nothing new, such as 2h."),
    ] = None,
    interval: Annotated[
        str, Option("--interval", metavar="TIME", help="Look for new ones this often.")
    ] = "5s",
    as_json: Annotated[bool, Option("--json", help="Print one line of JSON for each.")] = False,
) -> None:
    """Print each checkpoint's path, and wait for new ones.

    \b
    Examples:
      ckptmgr follow runs/a --unscored wer | xargs -n 1 python evaluate.py
      ckptmgr follow s3://bucket/run --after 7 --timeout 2h --json
    """
    limit = None if timeout is None else _seconds(timeout, "--timeout")
    pause = _seconds(interval, "--interval")
    with store.manager(path) as manager:
        for checkpoint in manager.follow(after, unscored=unscored, timeout=limit, interval=pause):
            if as_json:
                out.say_json(checkpoint, indent=None)
            else:
                out.say_path(checkpoint.path)


def score(
    store: opt.Store,
    path: opt.RunPath,
    words: Annotated[
        list[str],
        Argument(metavar="[N] METRIC=VALUE...", help="A checkpoint's number, and its metrics."),
    ],
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    as_json: opt.Json = False,
) -> None:
    """Add metrics to a checkpoint, or correct them.

    \b
    Examples:
      ckptmgr score runs/a 7 wer=0.1 cer=0.04
      ckptmgr score runs/a --step 700 wer=0.1
    """
    number = int(words[0]) if words[0].isdecimal() else None
    metrics = dict(map(_metric, words if number is None else words[1:]))
    if not metrics:
        raise ConfigError("Give at least one METRIC=NUMBER, as in wer=0.1")
    chosen = _chosen(store, path, number, steps, bests)
    with store.manager(path) as manager:
        scored = manager.set_metrics(chosen, metrics)
    if as_json:
        out.say_json(scored)
    else:
        out.say(f"Scored {scored.path}: {out.metrics_text(scored.metrics)}")


def rollback(
    store: opt.Store,
    path: opt.RunPath,
    number: Annotated[
        int | None, Argument(metavar="[N]", min=0, help="A checkpoint's number.")
    ] = None,
    steps: pick.Steps = None,
    bests: pick.Bests = None,
    as_json: opt.Json = False,
) -> None:
    """Make an older checkpoint the newest again.

    It verifies that one, commits it under the next number, and removes nothing. Stop the training
    first, or its next save is the newest again.

    \b
    Examples:
      ckptmgr rollback runs/a 7
      ckptmgr rollback runs/a --best loss
    """
    from ckptmgr.retention import as_number

    chosen = _chosen(store, path, number, steps, bests)
    with store.manager(path) as manager:
        again = manager.rollback(chosen)
    if as_json:
        out.say_json(again)
    else:
        out.say(f"Rolled back to checkpoint {as_number(chosen)}, as {again.path}")


def _chosen(
    store: opt.Store, path: str, number: int | None, steps: pick.Steps, bests: pick.Bests
) -> "int | Checkpoint":
    chosen = pick.one(store, path, number, steps, bests, required=True)
    if chosen is None:
        raise ConfigError(f"{path} is one checkpoint's folder. Name the run above it")
    return chosen


def _metric(pair: str) -> tuple[str, float]:
    name, _, text = pair.rpartition("=")
    try:
        if name:
            return name, float(text)
    except ValueError:
        pass
    raise ConfigError(f"A score is METRIC=NUMBER, as in wer=0.1, not {pair!r}")


def _seconds(text: str, option: str) -> float:
    """A bare number is seconds, as in Python."""
    return opt.duration(f"{text}s" if text[-1:].isdigit() else text, option).total_seconds()
