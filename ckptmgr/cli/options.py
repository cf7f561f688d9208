"""The arguments that the commands share, and how their text is read."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import wraps
from inspect import Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from ckptmgr.cli.output import shows_bars
from ckptmgr.errors import ConfigError

if TYPE_CHECKING:
    from ckptmgr.config import CheckpointConfig
    from ckptmgr.format.checkpoint import Checkpoint
    from ckptmgr.manager import CheckpointManager
    from ckptmgr.pipeline.load.checkpoint_reader import CheckpointReader
    from ckptmgr.storage.run.run import Run

RunPath = Annotated[str, Argument(metavar="RUN", help="The run: a folder or a URL.")]
RunOrFolder = Annotated[
    str, Argument(metavar="RUN", help="A run, or one checkpoint's folder: a path or a URL.")
]
Number = Annotated[
    int | None, Argument(metavar="N", min=0, help="A checkpoint's number. By default the newest.")
]

Prefix = Annotated[
    str, Option("--prefix", metavar="NAME", help="Checkpoints are the folders NAME.<number>.")
]
Storage = Annotated[
    list[str] | None,
    Option(
        "--storage-option",
        "-o",
        metavar="KEY=VALUE",
        help="For fsspec; repeatable. VALUE is JSON or else text, dots in KEY nest, "
        "and @FILE reads a JSON object.",
    ),
]
SourceStorage = Annotated[
    list[str] | None,
    Option("--source-option", metavar="KEY=VALUE", help="Like -o, for the source alone."),
]
TargetStorage = Annotated[
    list[str] | None,
    Option("--target-option", metavar="KEY=VALUE", help="Like -o, for the target alone."),
]
BackendName = Annotated[
    str | None,
    Option("--backend", metavar="NAME", help="disk, object or rename. By default from the URL."),
]
Config = Annotated[
    str | None,
    Option("--config", metavar="JSON", help="Settings: a JSON file, or a JSON object."),
]
Key = Annotated[
    str | None,
    Option(
        "--key",
        metavar="KEY",
        help="Only this object, or a path such as model/layers.0, where * stands for any text.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print strict JSON.")]
Yes = Annotated[bool, Option("--yes", "-y", help="Do not ask first.")]
DryRun = Annotated[bool, Option("--dry-run", help="Show what would go, and change nothing.")]
AllowPickle = Annotated[
    bool, Option("--allow-pickle", help="Load pickles, which can run any code.")
]

PREFIX = "checkpoint"

_UNITS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_SPAN = r"(\d+(?:\.\d+)?)([smhdw])"


@dataclass(frozen=True)
class Store:
    """The options that say how to reach a run. A command gets them as its parameter `store`."""

    prefix: Prefix = PREFIX
    storage: Storage = None
    backend: BackendName = None
    config: Config = None

    def open(self, path: str) -> AbstractContextManager["Run"]:
        from ckptmgr.storage.run.run import open_run

        options = storage_options(self.storage)
        return open_run(path, self.prefix, options, self.backend, settings(self.config))

    def manager(self, path: str, config: "CheckpointConfig | None" = None) -> "CheckpointManager":
        """One that acts alone, and has no cache."""
        from ckptmgr.manager import CheckpointManager

        return CheckpointManager(
            path,
            prefix=self.prefix,
            storage_options=storage_options(self.storage),
            backend=self.backend,
            config=config or settings(self.config),
            cache_dir=False,
            process_group=False,
            progress=shows_bars(),
        )

    @contextmanager
    def read(
        self, path: str, number: "int | Checkpoint | None", shares: int = 1
    ) -> Iterator["CheckpointReader"]:
        """Exactly one checkpoint, with no cache, and with one of `shares` parts of the budget."""
        from ckptmgr.pipeline.context import Context
        from ckptmgr.pipeline.load.checkpoint_reader import open_exactly

        with self.open(path) as run:
            config = replace(run.config, memory_budget=run.config.memory_budget // shares or 1)
            how = Context(run_url=run.backend.url, config=config, cache_dir=False, progress=False)
            with closing(how), open_exactly(run.select(number, or_folder=True), how) as reader:
                yield reader


def with_store_options(command: Callable[..., None]) -> Callable[..., None]:
    """`command` as typer needs it: in place of its first parameter, `store`, each field of that."""
    first, *own = signature(command).parameters.values()
    if first.annotation is not Store:
        return command
    shared = signature(Store).parameters

    def spread(**given: Any) -> None:
        command(Store(**{name: given.pop(name) for name in shared}), **given)

    vars(spread)["__signature__"] = Signature([*own, *shared.values()])
    return wraps(command)(spread)


def settings(text: str | None) -> "CheckpointConfig":
    """The value of --config."""
    from ckptmgr.config import read_config

    if text is not None and text.lstrip().startswith("{"):
        return read_config(_json_object(text, "--config"))
    return read_config(text)


def storage_options(*lists: Iterable[str] | None) -> dict[str, Any]:
    """Options from KEY=VALUE and @FILE, the later ones winning. No error quotes a value."""
    options: dict[str, Any] = {}
    for item in (item for items in lists for item in items or ()):
        _merge(options, _from_file(item[1:]) if item.startswith("@") else _from_pair(item))
    return options


def duration(text: str, option: str) -> timedelta:
    """A time such as 90s, 15m, 1h30m, 7d or 2w. Only 0 needs no unit."""
    if text == "0" or re.fullmatch(f"(?:{_SPAN})+", text):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_SPAN, text))
        if seconds < timedelta.max.total_seconds():
            return timedelta(seconds=seconds)
    raise ConfigError(f"{option} takes a time such as 90s, 15m, 12h or 7d, not {text!r}")


def _from_pair(item: str) -> dict[str, Any]:
    key, equals, text = item.partition("=")
    if not equals or not all(key.split(".")):
        raise ConfigError("A storage option is KEY=VALUE or @FILE, as in -o anon=true")
    try:
        value = json.loads(text, parse_constant=str)
    except (ValueError, RecursionError):
        if text.startswith("{"):
            raise ConfigError(f"The storage option {key!r} starts as JSON, but is none") from None
        value = text
    *above, last = key.split(".")
    nested = {last: value}
    for part in reversed(above):
        nested = {part: nested}
    return nested


def _from_file(path: str) -> dict[str, Any]:
    try:
        return _json_object(Path(path).expanduser().read_bytes(), path)
    except OSError as error:
        raise ConfigError(f"Cannot read the storage options in {path}: {error.strerror}") from None


def _json_object(text: str | bytes, where: str) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{where} is not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must hold one JSON object, in braces")
    return value


def _merge(options: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, dict) and isinstance(options.get(key), dict):
            _merge(options[key], value)
        else:
            options[key] = value
