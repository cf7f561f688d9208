"""The commands as one program, and how each error becomes a message and an exit status."""

import logging
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from ckptmgr import __version__
from ckptmgr._compat.typer import skip_validation
from ckptmgr.cli import bench, cache, check, diff, listing, moving, removing, show, training
from ckptmgr.cli.options import with_store_options
from ckptmgr.cli.output import ClosedPipe, Failure, note, say
from ckptmgr.errors import CheckpointError, ConfigError

FAILURE, USAGE, INTERRUPTED, CLOSED_PIPE = 1, 2, 130, 141

# The library's messages name Python's arguments.
_AS_OPTIONS = {
    "allow_pickle=True": "--allow-pickle",
    "overwrite=True": "--overwrite",
    "gc(older_than=0)": "`ckptmgr gc --older-than 0`",
    "strip_prefix=": "--strip-prefix ",
    "find(step=...)": "--step",
    "Pass key=": "Pass --key",
    "dtype must be a floating": "--dtype must be a floating",
    "weights_only is for": "--weights-only is for",
    "the weights with key": "the weights with --key",
    "max_shard_size is": "--max-shard-size is",
    ", or read it with ckptmgr.load or ckptmgr.restore": "",
}

_COMMANDS: dict[str, Callable[..., None]] = {
    "ls": listing.ls,
    "latest": listing.latest,
    "show": show.show,
    "verify": listing.verify,
    "diff": diff.diff,
    "follow": training.follow,
    "score": training.score,
    "rollback": training.rollback,
    "prune": removing.prune,
    "rm": removing.rm,
    "gc": removing.gc,
    "pin": removing.pin,
    "unpin": removing.unpin,
    "cp": moving.cp,
    "export": moving.export,
    "import": moving.import_,
    "cache": cache.cache,
    "bench": bench.bench,
    "check": check.check,
}
# These must answer at once, and take only text and flags.
_TEXT_ONLY = ("ls", "latest")


class _TextCommand(TyperCommand):
    def get_params(self, ctx: Any) -> list[Any]:
        return skip_validation(super().get_params(ctx))


class _Group(TyperGroup):
    def get_params(self, ctx: Any) -> list[Any]:
        return skip_validation(super().get_params(ctx))

    def invoke(self, ctx: Any) -> Any:
        """Errors end here, since typer would take a socket's EPIPE for a closed stdout."""
        try:
            return super().invoke(ctx)
        except ClosedPipe:
            raise typer.Exit(CLOSED_PIPE) from None
        except KeyboardInterrupt:
            note("Interrupted")
            raise typer.Exit(INTERRUPTED) from None
        except (CheckpointError, Failure, OSError, MemoryError) as error:
            _report("error", _text_of(error))
            raise typer.Exit(USAGE if isinstance(error, ConfigError) else FAILURE) from None


def _version(wanted: bool) -> None:
    if wanted:
        say(f"ckptmgr {__version__}")
        raise typer.Exit


def _top(
    version: Annotated[
        bool, typer.Option("--version", callback=_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Look after PyTorch checkpoints on a local disk, S3, GCS, Azure or any fsspec URL.

    \b
    Examples:
      ckptmgr ls s3://bucket/run
      ckptmgr prune runs/a --keep-last 3 --keep-best loss
      ckptmgr export runs/a model.safetensors

    Exit status: 0 fine, 1 damage or failure, 2 wrong usage.
    """


def _program() -> Any:
    app = typer.Typer(
        cls=_Group,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top)
    for name, command in _COMMANDS.items():
        kind = _TextCommand if name in _TEXT_ONLY else None
        app.command(name, cls=kind)(with_store_options(command))
    return typer.main.get_command(app)


def run(args: Sequence[str]) -> int:
    """Run one command line, and return its exit status."""
    with _logging_to_stderr():
        try:
            status = _program().main(list(args) or ["--help"], "ckptmgr", standalone_mode=False)
        except Exception as error:
            return _refused(error)
    return status if isinstance(status, int) else 0


def _refused(error: Exception) -> int:
    # By its attributes: only some versions of typer take these classes from click.
    if hasattr(error, "format_message") and hasattr(error, "exit_code"):
        command = getattr(getattr(error, "ctx", None), "command_path", "ckptmgr")
        text = " ".join(error.format_message().split())
        _report("error", f"{text}{'' if text[-1:] in '.?' else '.'} See '{command} --help'")
        return int(error.exit_code)
    if isinstance(error, ClosedPipe):
        return CLOSED_PIPE
    # A bug. Its text may still quote a checkpoint, so it goes the same way as all other text.
    for line in "".join(traceback.format_exception(error)).splitlines():
        note(line)
    return FAILURE


def _text_of(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return "Out of memory" if isinstance(error, MemoryError) else str(error)


def _report(level: str, text: str) -> None:
    for argument, option in _AS_OPTIONS.items():
        text = text.replace(argument, option)
    note(f"{level}: {text}")


class _Handler(logging.Handler):
    """Our warnings, one line each. Drivers log tracebacks of what is retried or reported anyway."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith(("ckptmgr", "py.warnings")):
            _report(record.levelname.lower(), record.getMessage().rstrip())


@contextmanager
def _logging_to_stderr() -> Iterator[None]:
    handler = _Handler()
    logging.getLogger().addHandler(handler)
    logging.captureWarnings(True)
    try:
        yield
    finally:
        logging.captureWarnings(False)
        logging.getLogger().removeHandler(handler)
