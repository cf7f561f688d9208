"""A checkpoint as a safetensors file, a folder for `from_pretrained`, or a `torch.save` file."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import IO, Any, Literal, cast

import torch

from ckptmgr.config import CheckpointConfig, read_config
from ckptmgr.config.values import size
from ckptmgr.convert.arguments import check_flags, split
from ckptmgr.convert.lightning_state import Layout
from ckptmgr.convert.model_folder import ADAPTER_WEIGHTS, ModelFolder, model_folder, pretrained_in
from ckptmgr.convert.outputs import Output, Stream
from ckptmgr.convert.predecessors import earlier_checkpoints
from ckptmgr.convert.protection import refuse_checkpoint_folder
from ckptmgr.convert.safe_load import refused_keys
from ckptmgr.convert.safetensors_file import encode_header
from ckptmgr.convert.torch_values import load_as_ckpt, load_for_export
from ckptmgr.convert.trainer_folder import FILES, TRAINING
from ckptmgr.convert.weights import Weights, float_dtype
from ckptmgr.errors import ConfigError, UnsupportedTypeError, listed
from ckptmgr.format import tree
from ckptmgr.format.checkpoint import Checkpoint
from ckptmgr.format.engines import WEIGHTS, engine_parts
from ckptmgr.format.safetensors_header import CODES, METADATA
from ckptmgr.pipeline.context import Context
from ckptmgr.pipeline.load import key_paths
from ckptmgr.pipeline.load.checkpoint_reader import contents_of, open_exactly
from ckptmgr.pipeline.load.contents import Contents, SavedLeaf, SavedTensor, grouped
from ckptmgr.storage.backends import open_backend
from ckptmgr.storage.backends.paths import Location, Options
from ckptmgr.storage.io.progress import Progress
from ckptmgr.storage.run.run import open_run
from ckptmgr_aio.writers import Writer

logger = logging.getLogger(__name__)

Form = Literal["safetensors", "torch", "folder"]
Tensors = dict[str, SavedTensor]

_TORCH = (".pt", ".pth", ".bin", ".ckpt")
# Whoever writes one of these expects a file, and would be puzzled by a folder.
_FOREIGN = (".gguf", ".gz", ".h5", ".json", ".npz", ".onnx", ".pkl", ".safetensor", ".tar", ".zip")
_SHARD_SIZE = 5 * 10**9


def export_checkpoint(
    source: Location,
    target: Location,
    *,
    number: int | Checkpoint | None = None,
    key: str | None = None,
    overwrite: bool = False,
    max_shard_size: int | str | None = None,
    prefix: str = "checkpoint",
    source_options: Options | None = None,
    target_options: Options | None = None,
    source_backend: str | None = None,
    config: Any = None,
    allow_pickle: bool = False,
    progress: bool = False,
    dtype: torch.dtype | str | None = None,
    average: int | None = None,
    tied_once: bool = False,
    weights_only: bool = False,
) -> Checkpoint:
    """Write a run's newest checkpoint, its `number`, or a checkpoint's folder in another format.

    A `target` that ends in `.safetensors` or `.pt` becomes such a file. Any other becomes a folder
    of shards with the index that `from_pretrained` reads. `key` names the object or key path to
    take: by default all for `.pt`, and else the model. Returns the checkpoint that was exported.
    The folder of a Trainer's run, or of a `Pretrained`, also gets the configuration and tokenizer.

    `dtype` casts the floating-point tensors. `average` averages them over that many checkpoints,
    which end with the chosen one. `tied_once` writes a tied weight under its first name alone.

    A `.ckpt` of Lightning's run is the file that Lightning would write, unless `key` is given.
    `weights_only` leaves out of it what only training needs.
    """
    check_flags(
        overwrite=overwrite,
        allow_pickle=allow_pickle,
        progress=progress,
        tied_once=tied_once,
        weights_only=weights_only,
    )
    cast_to = float_dtype(dtype)
    if average is not None and (type(average) is not int or average < 1):
        raise ConfigError(f"average must be a number of checkpoints, 1 or more, not {average!r}")
    settings = read_config(config)
    if settings.writer.type == "mock":
        raise ConfigError("writer.type is 'mock', which stores nothing. Export with another")
    if not isinstance(key, str | None):
        raise ConfigError(f"key must be the name of one object, such as 'model', not {key!r}")
    folder, name = split(target)
    form = _form(name, os.fspath(target))
    shard_size = _shard_size(max_shard_size, form)
    # The reader gets half of the budget; the slab and the writer a quarter each.
    reading = replace(settings, memory_budget=max(settings.memory_budget // 2, 1))
    # With no cache: an export must not push a trainer's checkpoint out of it.
    for_export = partial(Context, config=reading, cache_dir=False, progress=progress)
    with (
        open_run(source, prefix, source_options, source_backend, settings) as run,
        closing(open_backend(folder, storage_options=target_options, config=settings)) as backend,
        closing(for_export(run_url=run.backend.url, allow_pickle=allow_pickle)) as context,
    ):
        output = Output(backend, name, settings, overwrite)
        refuse_checkpoint_folder(target, form == "folder", run, target_options)
        (output.check_folder if form == "folder" else output.check_file)()
        selection = run.select(number, or_folder=True)
        reader = open_exactly(selection, context)
        contents = contents_of(reader)
        earlier = [
            contents_of(open_exactly(run.select(checkpoint), context))
            for checkpoint in earlier_checkpoints(run, reader.checkpoint, average or 1)
        ]
        _warn_of_bases(contents, key)
        blend = partial(Weights, contents, earlier=earlier, dtype=cast_to)
        is_ckpt = form == "torch" and key is None and name.lower().endswith(".ckpt")
        ckpt = load_as_ckpt(context, selection, contents, blend, weights_only) if is_ckpt else None
        if weights_only and ckpt is None:
            raise ConfigError(
                "weights_only is for a .ckpt of Lightning's run, without a key. Otherwise choose "
                "the weights with key"
            )
        if form == "torch":
            value = ckpt or load_for_export(context, selection, contents, key, blend)
            output.write_file(partial(_torch_save, value, settings))
            _warn_of_refusals(value, key)
        else:
            key = _model_in(contents) if key is None else key
            rest = model_folder(contents, key, cast_to) if form == "folder" else ModelFolder()
            if cast_to or earlier:
                rest.refuse_conversion()
            if rest.is_whole:
                output.write_folder([], lambda names: b"", rest.files)
                return reader.checkpoint
            key += f"/{WEIGHTS}" * bool(engine_parts(contents.objects.get(key)))
            weights = blend(leaves := rest.weights_among(contents, key))
            tensors = _tensors(contents, key, leaves, weights)
            bar = Progress(progress)
            _write_tensors(weights, tensors, tied_once, output, shard_size, settings, bar, rest)
    return reader.checkpoint


def _form(name: str, given: str) -> Form:
    name = "" if given.endswith("/") else name.lower()
    if name.endswith(_FOREIGN):
        raise ConfigError(
            f"There is no export to {name!r}. End the name in .safetensors or .pt for such a file, "
            "or in a slash for a folder"
        )
    if name.endswith(".safetensors"):
        return "safetensors"
    return "torch" if name.endswith(_TORCH) else "folder"


def _shard_size(given: int | str | None, form: Form) -> int | None:
    """The tensor bytes in a shard, or None for a single file."""
    if form != "folder":
        if given is not None:
            raise ConfigError("max_shard_size is for a folder, but the target names a single file")
        return None
    try:
        return _SHARD_SIZE if given is None else int(size(1)(given))
    except ValueError as error:
        raise ConfigError(f"max_shard_size is {given!r}, but {error}") from None


def _warn_of_bases(contents: Contents, key: str | None) -> None:
    for name in contents.objects if key is None else key_paths.objects_for(key, contents.objects):
        if count := contents.base_size(name):
            logger.warning(
                "%r was saved through Trainable, so the export lacks the %d tensors of its base. "
                "Load it onto that base with strict=False",
                name,
                count,
            )


def _warn_of_refusals(value: Any, key: str | None) -> None:
    if refused := [path or key or "" for path in refused_keys(value)]:
        logger.warning(
            "By default torch.load will refuse this file, because of %s. Load it with "
            "weights_only=False, or export a key that leaves those out",
            listed(refused, 20),
        )


def _torch_save(value: Any, config: CheckpointConfig, writer: Writer) -> None:
    as_zip = config.checkpoint_serialization
    torch.save(value, cast(IO[bytes], writer), _use_new_zipfile_serialization=as_zip)


def _model_in(contents: Contents) -> str:
    """The object named "model", else the only `Pretrained`, the only module, or the only object."""
    objects = contents.objects
    modules = [name for name, node in objects.items() if node and _is_module(node)]
    named = [name for name in objects if name == "model"]
    if not named and (layout := Layout.of(objects)):
        return layout.weights
    if objects.keys() == {TRAINING, FILES}:  # An import, whose weights stayed among its files.
        return FILES
    for names in (named, pretrained_in(contents), modules, list(objects)):
        if len(names) == 1:
            return names[0]
    raise ConfigError(
        f"It is not clear which object of {contents.saved.path} is the model. "
        f"Pass key= with one of {listed(list(objects))}"
    )


def _is_module(node: Any) -> bool:
    return type(node) is list and (node[0] in ("module", "trainable") or bool(engine_parts(node)))


def _tensors(contents: Contents, chosen: str, items: list[SavedLeaf], weights: Weights) -> Tensors:
    """The tensors of `items`, by their keys below the chosen one, joined with dots."""
    saved, path = contents.saved, key_paths.root(chosen, [item.path for item in items])
    tensors: Tensors = {}
    for item in items:
        if item.tensor is None or item.kind not in tree.TENSORS:
            continue
        key = ".".join(item.path[len(path) :] or path[-1:])
        problem = None
        if item.kind != "tensor":
            problem = f"belongs to a {item.kind} tensor"
        elif (dtype := weights.written(item.tensor).dtype) not in CODES:
            problem = f"is {dtype}"
        elif key in tensors or key == METADATA or not tree.is_text(key):
            problem = f"would get the name {key!r}, taken or invalid"
        if problem:
            raise UnsupportedTypeError(
                f"Safetensors cannot hold {item.key!r} of {saved.path}: it {problem}. "
                "Export to a .pt file"
            )
        tensors[key] = item.tensor
    if not tensors:
        raise UnsupportedTypeError(
            f"{chosen!r} in {saved.path} has no tensor. Choose another key, or a .pt file"
        )
    if left := [item.key for item in items if item.kind != "tensor"]:
        logger.warning("Safetensors holds only tensors, so this leaves out %s", listed(left, 3))
    return tensors


def _write_tensors(
    weights: Weights,
    tensors: Tensors,
    tied_once: bool,
    output: Output,
    shard_size: int | None,
    config: CheckpointConfig,
    progress: Progress,
    rest: ModelFolder,
) -> None:
    # By default a tie is written under each name: which one a loader needs depends on the model.
    first: dict[SavedTensor, str] = {}
    ties = {key: first[t] for key, t in tensors.items() if first.setdefault(t, key) != key}
    # The metadata has a "format" of its own, so it cannot note a tie of that name.
    left_out = ties.keys() - {"format"} if tied_once else set()
    written = {key: weights.written(t) for key, t in tensors.items() if key not in left_out}
    total = sum(tensor.nbytes for tensor in written.values())
    buffer = weights.buffer([tensors[key] for key in written], config.memory_budget // 4)

    def parts(header: bytes, ordered: list[SavedTensor]) -> Iterator[memoryview]:
        yield memoryview(header)
        for _, flat in weights.read(ordered, buffer):
            yield flat.view(torch.uint8).numpy().data
            progress.advance(flat.nbytes)

    def stream(group: Tensors, saved: Tensors = tensors) -> Stream:
        # Widest elements first: the format allows no padding, and this aligns every tensor.
        group = dict(sorted(group.items(), key=lambda item: -item[1].itemsize))
        noted = {key: to for key, to in ties.items() if (to if key in left_out else key) in group}
        header = encode_header(group, noted)
        nbytes = sum(tensor.nbytes for tensor in group.values())
        return Stream(len(header) + nbytes, partial(parts, header, [saved[k] for k in group]))

    with progress.bar("Exporting", total):
        if shard_size is None:
            output.stream_file(stream(written))
        elif rest.is_adapter:
            # PEFT reads one file for each adapter, and no index.
            files = dict(rest.files)
            for file, keys in (rest.adapters or {ADAPTER_WEIGHTS: {k: k for k in tensors}}).items():
                own = {key: tensors[saved_as] for key, saved_as in keys.items()}
                files[file] = stream({key: weights.written(t) for key, t in own.items()}, own)
            output.write_folder([], lambda names: b"", files)
        else:
            groups = grouped(written, shard_size)
            shards = [stream(group) for group in groups]
            output.write_folder(shards, partial(_index, groups, total), rest.files)
    weights.warn_of_overflow()


def _index(groups: list[Tensors], total: int, names: list[str]) -> bytes:
    homes = {key: name for name, group in zip(names, groups, strict=True) for key in group}
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    return json.dumps(index, indent=2).encode() + b"\n"
