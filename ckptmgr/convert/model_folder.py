"""What a folder for `from_pretrained` holds beside the weights, as far as a checkpoint has it."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatch
from functools import partial

from ckptmgr.config import MIB
from ckptmgr.convert.outputs import Stream
from ckptmgr.convert.trainer_folder import FILES, INCOMPLETE, STATE_FILE, TORCH_FILES
from ckptmgr.errors import ConfigError, CorruptCheckpointError, StateMismatchError, listed
from ckptmgr.format import tree
from ckptmgr.format.engines import WEIGHTS, engine_parts
from ckptmgr.format.files import FileRecord, name_problem, spans
from ckptmgr.format.index import Node
from ckptmgr.format.manifest import parse_json
from ckptmgr.pipeline.load.contents import Contents, SavedLeaf
from ckptmgr.pipeline.load.saved import SavedCheckpoint

#: The key in a module's metadata under which `Pretrained` stores its files.
FILES_IN_MODULE = "ckptmgr.pretrained"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
#: For each adapter's file, and each key in it, the key in the saved module.
ADAPTER_KEYS = "adapter_keys.json"

_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
# What only a resume needs, and what the export writes anew.
_LEFT_OUT = (
    *(*TORCH_FILES, STATE_FILE, INCOMPLETE, ADAPTER_KEYS, "training_args.bin", "rng_state*.pth"),
    *("optimizer.bin", "optimizer_*/*", "pytorch_model*", "global_step*/*", "latest"),
    *("zero_to_fp32.py", "model*.safetensors", "model.safetensors.index.json", ADAPTER_WEIGHTS),
)


@dataclass(frozen=True)
class ModelFolder:
    """`files` are copied. `adapters` says for each adapter's file where its tensors are saved."""

    files: dict[str, Stream] = field(default_factory=dict)
    adapters: dict[str, dict[str, str]] = field(default_factory=dict)
    is_adapter: bool = False
    #: Whether `files` has the adapter's weights too: PEFT computed them, and the module lacks them.
    is_whole: bool = False

    def weights_among(self, contents: Contents, key: str) -> list[SavedLeaf]:
        """The leaves under `key` from which the weights are written."""
        leaves = contents.leaves(key)
        if self.adapters:
            wanted = {saved_as for keys in self.adapters.values() for saved_as in keys.values()}
            leaves = [leaf for leaf in leaves if leaf.path[-1] in wanted]
            if lacking := wanted - {leaf.path[-1] for leaf in leaves}:
                raise StateMismatchError(
                    f"{contents.saved.path} lacks the adapter's weights {listed(sorted(lacking))}"
                )
        if tree.tag_of(contents.objects.get(key)) == "files":
            return [leaf for leaf in leaves if leaf.tensor] or leaves
        return leaves

    def refuse_conversion(self) -> None:
        """Raise if some weights would be copied as they are."""
        if copied := [name for name in self.files if name.endswith(ADAPTER_WEIGHTS)]:
            raise ConfigError(
                f"{listed(copied)} can only be copied. Export without dtype and average"
            )


def pretrained_in(contents: Contents) -> list[str]:
    """The objects that were saved with `Pretrained`."""
    return [name for name, node in contents.objects.items() if _files_in_module(node)]


def model_folder(contents: Contents, key: str, dtype: str | None) -> ModelFolder:
    """What belongs to the model at `key`. `dtype` is what the weights are cast to."""
    saved, name = contents.saved, key.partition("/")[0]
    node = contents.objects.get(name)
    if key != name and not (engine_parts(node) and key.count("/") == 1):
        return ModelFolder()
    # A `Pretrained` of the same module may lie beside it, under another name.
    alike = [contents.objects[each] for each in pretrained_in(contents)]
    alike = [each for each in alike if _module(each)[1] == _module(node)[1]]
    in_module = _files_in_module(node) or (_files_in_module(alike[0]) if alike else None)
    beside = contents.objects.get(FILES) if name == "model" else None
    found = next((each for each in (in_module, node, beside) if tree.tag_of(each) == "files"), None)
    if found is None:
        return ModelFolder()
    tree.check(found, f"{name!r} in {saved.path}")
    records = {r.name.removeprefix(found[1]): r for r in saved.files_under(found[1], None)}
    has_adapter = any(name.rpartition("/")[2] == _ADAPTER_CONFIG for name in records)
    is_adapter = has_adapter and (_CONFIG not in records or ADAPTER_KEYS in records)
    # The object's own tensors are written anew. Only weights that it does not give are copied.
    is_whole = is_adapter and (ADAPTER_WEIGHTS in records) != (found is node)
    files = {
        name: Stream(record.size, partial(_parts, saved, record))
        for name, record in records.items()
        if (is_whole and name == ADAPTER_WEIGHTS) or not any(fnmatch(name, p) for p in _LEFT_OUT)
    }
    if dtype and _CONFIG in files:
        files[_CONFIG] = _with_dtype(saved.reader.read_bytes(records[_CONFIG]), dtype)
    adapters: dict[str, dict[str, str]] = {}
    if record := records.get(ADAPTER_KEYS):
        where = f"{saved.path}/{record.name}"
        adapters = parse_json(saved.reader.read_bytes(record), dict[str, dict[str, str]], where)
        if any(map(name_problem, adapters)):
            raise CorruptCheckpointError(f"{where} names a file outside its folder")
    return ModelFolder(files, adapters, is_adapter, is_whole)


def _module(node: Node) -> Node:
    """The module's node in an engine's, or in its own. For anything else, that of an empty one."""
    match (engine_parts(node) or {}).get(WEIGHTS, node):
        case ["module", _, _] as module:
            return module
    return ["module", {}, None]


def _files_in_module(node: Node) -> Node:
    match _module(node)[2]:
        case ["ordered_dict", dict(metadata), _]:
            return metadata.get(FILES_IN_MODULE)
    return None


def _parts(saved: SavedCheckpoint, record: FileRecord) -> Iterator[memoryview]:
    source = saved.reader.source(record)
    for start, stop in spans(record, 0, record.size, 8 * MIB):
        view = memoryview(bytearray(stop - start))
        source.fill(view, start)
        yield view


def _with_dtype(text: bytes, dtype: str) -> Stream:
    """`from_pretrained` casts the weights to the configuration's dtype."""
    try:
        config = json.loads(text)
        config |= {name: dtype for name in ("dtype", "torch_dtype") if name in config}
        text = json.dumps(config, indent=2).encode() + b"\n"
    except (ValueError, TypeError):
        pass  # Then it is no configuration of Transformers, and is copied as it is.
    return Stream(len(text), lambda: [memoryview(text)])
