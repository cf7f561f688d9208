"""A checkpoint folder of Transformers' `Trainer`, as the objects of an import."""

import json
import logging
import os
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

from ckptmgr.convert.foreign import read_file, weight_files
from ckptmgr.convert.inputs import Inputs
from ckptmgr.convert.shards import whole_set
from ckptmgr.convert.torch_file import check_crcs
from ckptmgr.errors import CorruptCheckpointError, UnsupportedTypeError
from ckptmgr.storage.backends.os_errors import as_storage_error

logger = logging.getLogger(__name__)

#: The object with a folder's other files, where the weights are an object of their own.
FILES = "trainer"
#: The object with the values of `TORCH_FILES`, by the files' names.
TRAINING = "training"
#: Files of torch.save, which are pickles. Their values are stored instead.
TORCH_FILES = ("optimizer.pt", "scheduler.pt", "scaler.pt")
STATE_FILE = "trainer_state.json"
#: The Trainer keeps this file in a folder while it writes a save that a signal asked for.
INCOMPLETE = "checkpoint-is-incomplete.txt"
#: Marks a local folder that the adapter made, and may delete.
MARKER = ".ckptmgr-local-copy"
#: The name that the Trainer gives a checkpoint's folder.
STEP_FOLDER = re.compile(r"checkpoint-(\d+)")
# The Trainer's own file, FSDP's file or folder, and DeepSpeed's folder.
_OPTIMIZER = re.compile(r"optimizer\.(pt|bin)|optimizer_\d+|global_step\d+")


class TrainerFolder(NamedTuple):
    """`weights` is None if only FSDP's or DeepSpeed's own files have them. `others` are objects."""

    weights: Any
    others: dict[str, Any]
    step: int
    metrics: dict[str, float]


def is_trainer_folder(inputs: Inputs) -> bool:
    """Whether it is a checkpoint. An `output_dir` or a published model may have the state too."""
    names = [entry.name for entry in inputs.backend.list("")]
    is_named = STEP_FOLDER.fullmatch(inputs.backend.url.rstrip("/").rpartition("/")[2])
    return STATE_FILE in names and bool(is_named or has_optimizer(names))


def has_optimizer(names: Collection[str]) -> bool:
    """Whether a folder that lists these names holds an optimizer, under any strategy."""
    return any(map(_OPTIMIZER.fullmatch, names))


def read_trainer_folder(inputs: Inputs, allow_pickle: bool) -> TrainerFolder:
    """Everything in the folder. What is neither weights nor in `TORCH_FILES` stays a file."""
    names = [entry.name for entry in inputs.backend.list("", recursive=True) if not entry.is_folder]
    if INCOMPLETE in names:
        logger.warning("The Trainer has marked %s as incomplete", inputs.backend.url)
    step, metrics = _progress(inputs)
    for name in names:
        whole_set(name, names, inputs.backend.url)
    read = weight_files([name for name in names if "/" not in name])
    weights = read_file(inputs, read[0], allow_pickle) if read else None
    training = {}
    for name in filter(names.__contains__, TORCH_FILES):
        try:
            training[name] = read_file(inputs, name, False)
        except UnsupportedTypeError:
            logger.info("%s needs unpickling, so it is kept as a file", inputs.backend.url_of(name))
    rest = {name: inputs.fetch(name) for name in names if name not in (*read, *training, MARKER)}
    for name, path in rest.items():
        with as_storage_error("read", where := inputs.backend.url_of(name)):
            if name.endswith((".pt", ".pth", ".bin")):
                check_crcs(path, where)
    return TrainerFolder(weights, {TRAINING: training, FILES: _Files(rest)}, step, metrics)


def needs_pickle(names: Collection[str]) -> bool:
    """Whether the Trainer unpickles files of these names unsafely: DCP's, and DeepSpeed's."""
    return any(name.endswith((".metadata", "_states.pt")) for name in names)


def link_or_copy(file: str | Path, copy: str | Path) -> None:
    """Give `copy` the bytes of `file`. What was at `copy` is replaced, and never written to."""
    Path(copy).unlink(missing_ok=True)
    try:
        os.link(os.path.realpath(file), copy)
    except OSError:  # Another file system, or one without links.
        shutil.copyfile(file, copy)


def _progress(inputs: Inputs) -> tuple[int, dict[str, float]]:
    """The global step, and the numbers that were logged in it."""
    where = inputs.backend.url_of(STATE_FILE)
    with as_storage_error("read", where):
        text = inputs.fetch(STATE_FILE).read_bytes()
    try:
        state = json.loads(text)  # It may hold NaN, which only Python's parser takes.
        step = int(state["global_step"])
        logs = [log for log in state.get("log_history", ()) if log.get("step") == step]
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise CorruptCheckpointError(f"{where} is malformed: {error!r}. Get it again") from None
    logged = {name: value for log in logs for name, value in log.items() if name != "step"}
    return step, {name: value for name, value in logged.items() if type(value) in (int, float)}


class _Files:
    """Files to store as they are."""

    def __init__(self, paths: dict[str, Path]) -> None:
        self._paths = paths

    def serialize(self, target: Path) -> None:
        for name, path in self._paths.items():
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            link_or_copy(path, target / name)

    def deserialize(self, source: Path) -> None:
        raise NotImplementedError("An import only saves")
