"""Reads a `torch.save` file, safely unless told otherwise."""

import pickle
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from ckptmgr.errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError

_ZIP = b"PK\x03\x04"
TRUST = "Pass allow_pickle=True if you trust it"


def load_torch_file(path: Path, head: bytes, where: str, allow_pickle: bool) -> Any:
    """What a file that starts with `head` holds. Only the zip form can be mapped into memory."""
    is_zip = head.startswith(_ZIP)
    if not is_zip and not head.startswith(pickle.PROTO):
        raise CorruptCheckpointError(
            f"{where} is neither a torch.save file nor a safetensors file. Check the path"
        )
    with parsing(where, "torch.save file"):
        try:
            return torch.load(path, map_location="cpu", weights_only=not allow_pickle, mmap=is_zip)
        except pickle.UnpicklingError as error:
            if allow_pickle:
                raise
            named = re.search(r"GLOBAL (\S{1,200})", str(error))
            what = named[1] if named else "more than tensors and plain values, or is damaged"
            raise UnsupportedTypeError(
                f"Safe loading refuses {where}: it holds {what}. Unpickling can run any code. "
                f"{TRUST}"
            ) from None


@contextmanager
def parsing(where: str, what: str) -> Iterator[None]:
    """torch fails on a bad file in many ways, and a pickle in any way at all."""
    try:
        yield
    except (CheckpointError, MemoryError):
        raise
    except (ImportError, AttributeError) as error:
        raise UnsupportedTypeError(
            f"{where} cannot be unpickled: {error}. Make the classes that it names importable"
        ) from error
    except Exception as error:
        cause = str(error).split(". ")[0].partition("\n")[0][:300]
        raise CorruptCheckpointError(
            f"{where} cannot be read as a {what}: {type(error).__name__}: {cause}"
        ) from error
