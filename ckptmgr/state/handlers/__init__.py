"""One file for each kind of value, with its save and its load. All of them are imported here.

- `base`: the names that every handler imports.
- `scalars`: numbers, strings, paths, dates and dtypes.
- `containers`: dicts, lists and the other standard containers.
- `arrays`: bytes and NumPy arrays.
- `custom`: types passed to `register_type`.
- `instances`: dataclasses, enums, named tuples and pydantic models that are not registered.
- `configs`, `streams`, `versions`: OmegaConf's configs, `BytesIO`, `torch.__version__`.
- `pickles`: whatever no other handler can save.
- `tensors`, `dtensors`, `sharded`, `sparse`: dense tensors, DTensors, `Sharded`, sparse tensors.
- `subclasses/`, `quantized`: tensor subclasses such as torchao's, and torch's quantized tensors.
- `state_dicts`: any object with a state dict. `modules`, `optimizers/` and `loaders` extend it.
- `deepspeed/`: a DeepSpeed engine, with its partitions of the weights and of the optimizer.
- `prepared/`: the loaders of Accelerate and Fabric.
- `trainable/`: `Trainable`, a module without its frozen base.
- `generators`: random generators and `RNGState`.
- `user_files`: objects with `serialize` and `deserialize`.
- `per_rank`: `PerRank`, with its `key` and its `on_resize`.
- `markers`: the nodes that say how ranks held a value.

To add a kind of value, add a file with a `@register` subclass of `Handler`. If it writes a new
tag, also add that tag's row to `GRAMMAR` in `ckptmgr.format.tree`, from which the tools that run
without torch check and list it, and name it in a feature in `ckptmgr.format.features`.
"""

import importlib
import pkgutil

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
