"""Reads a `torch.save` file, safely unless told otherwise."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import torch

from ckptmgr.errors import CheckpointError, CorruptCheckpointError, UnsupportedTypeError

ZIP = b"PK\x03\x04"
TRUST = "Pass allow_pickle=True if you trust it"


def load_torch_file(path: Path, head: bytes, where: str, allow_pickle: bool) -> Any:
    """What a file that starts with `head` holds. Only the zip form can be mapped into memory."""
    is_zip = head.startswith(ZIP)
    if not is_zip and not head.startswith(pickle.PROTO):
        raise CorruptCheckpointError(
            f"{where} is neither a torch.save file nor a safetensors file. Check the path"
        )
    with parsing(where, "torch.save file"):
        if is_zip:
            check_crcs(path, where)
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


def check_crcs(archive: Path | IO[bytes], where: str) -> None:
    """Raise if a member of a zip fails its CRC, which `torch.load` never looks at."""
    # torch judges the structure: it reads some of its own archives that `zipfile` refuses.
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(archive) as members:
        # After `set_crc32_options(False)`, torch writes 0 in place of a CRC.
        for member in (member for member in members.infolist() if member.CRC):
            with suppress(zipfile.BadZipFile), members.open(member) as file:
                try:
                    while file.read(1 << 20):
                        pass
                except zipfile.BadZipFile:
                    raise CorruptCheckpointError(
                        f"{where} is damaged: {member.filename[:200]!r} in it fails its CRC. "
                        "Get it again, or import an earlier one"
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
