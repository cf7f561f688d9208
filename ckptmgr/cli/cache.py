"""cache: shows and clears the local cache of remote runs."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ckptmgr.cli import options as opt
from ckptmgr.cli import output as out
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.storage.cache.folders import CacheEntry

_COLUMNS = (
    out.Column("run", wraps=True),
    out.Column("trainer", wraps=True),
    out.Column("id"),
    out.Column("size", right=True),
    out.Column("used", right=True),
)


def cache(
    path: Annotated[
        str | None, Argument(metavar="RUN", help="Only the entries of the run at this URL.")
    ] = None,
    clear: Annotated[bool, Option("--clear", help="Remove the entries.")] = False,
    cache_dir: Annotated[
        str | None,
        Option(
            "--cache-dir",
            metavar="FOLDER",
            help="By default $CKPTMGR_CACHE_DIR, else the user's cache folder.",
        ),
    ] = None,
    as_json: opt.Json = False,
    storage: opt.Storage = None,
    backend: opt.BackendName = None,
) -> None:
    """Show or clear the local cache of remote runs.

    Clearing it loses nothing: the next load downloads again.

    \b
    Examples:
      ckptmgr cache
      ckptmgr cache s3://bucket/run --clear
    """
    from ckptmgr.storage.cache.cache import cache_entries, cache_root, clear_cache
    from ckptmgr.storage.cache.folders import space_of

    url = None
    if path is not None:
        with opt.Store(storage=storage, backend=backend).open(path) as run:
            url = run.backend.url
        if run.backend.local_path is not None:
            raise ConfigError(
                f"{url} is a local folder, and only remote runs are cached. "
                "Pass a URL, or --clear to empty the cache"
            )
    if clear:
        entries = clear_cache(cache_dir, url)
    else:
        entries = [entry for entry in cache_entries(cache_dir) if url in (None, entry.run)]
    if as_json:
        out.say_json([_record(entry) for entry in entries])
        return
    if entries:
        out.table(_COLUMNS, [_row(entry) for entry in entries])
    amount = f"{out.counted(len(entries), 'checkpoint')} ({out.size_text(space_of(entries))})"
    root = cache_root(cache_dir)
    out.say(f"Removed {amount} from {root}" if clear else f"{amount} in {root}")


def _row(entry: "CacheEntry") -> list[out.Cell]:
    size, used = out.size_text(entry.nbytes), f"{out.age_text(entry.last_use)} ago"
    return [entry.run, entry.trainer_id, entry.checkpoint_id[:8], size, used]


def _record(entry: "CacheEntry") -> dict[str, Any]:
    names = ("run", "trainer_id", "checkpoint_id", "nbytes", "last_use")
    return {name: getattr(entry, name) for name in names} | {"path": str(entry.path)}
