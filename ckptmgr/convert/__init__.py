"""Conversions to and from other formats. The three functions are also exported by `ckptmgr`.

- `exporting`, `importing`: `export_checkpoint` and `import_checkpoint`.
- `arguments`: the paths and flags that both take.
- `slabs`: reads tensors of any size through one buffer.
- `weights`: casts and averages the tensors of an export. `predecessors`: chooses what it averages.
- `torch_values`: loads what a `.pt` export saves.
- `safe_load`: finds what `torch.load` will refuse in a `.pt` export.
- `protection`: keeps an export out of checkpoints' folders.
- `outputs`: writes an export atomically. `inputs`: makes an import's files local.
- `ordering`: the order of many sources. `shards`: checks that a set of shards is whole.
- `foreign`: detects the format of a file or folder.
- `model_folder`: the configuration, tokenizer and adapters that go into an exported folder.
- `trainer_folder`: a folder of Transformers' `Trainer` as the objects of an import.
- `lightning_state`, `lightning_hparams`: Lightning's dictionary as objects, and back.
- `safetensors_file`, `torch_file`, `dcp`: one format each.
"""

from typing import TYPE_CHECKING, Any

import ckptmgr

if TYPE_CHECKING:
    from ckptmgr.convert.exporting import export_checkpoint
    from ckptmgr.convert.importing import import_checkpoint
    from ckptmgr.storage.replication.copy import copy_checkpoints

__all__ = ["copy_checkpoints", "export_checkpoint", "import_checkpoint"]

# Imported at first use, through the table in `ckptmgr`, so that a copy never imports torch.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(ckptmgr, name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
