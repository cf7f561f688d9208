"""Drop-in replacements for `torch.save` and `torch.load`."""

import os
import stat
from contextlib import suppress
from typing import IO, Any, cast

from ckptmgr_aio.fast_writer import FastFileWriter, FastFileWriterConfig
from ckptmgr_aio.reader import FastFileReader
from ckptmgr_aio.system import sync_folder


def save(
    obj: Any, path: Any, *args: Any, config: FastFileWriterConfig | None = None, **options: Any
) -> None:
    """`torch.save`, with its arguments, but atomic and durable.

    `path` holds either its old content or the whole new one, whenever the process dies. A file
    object, a pipe or a device cannot be replaced, and is left to `torch.save`.
    """
    import torch

    old = _status(path) if isinstance(path, str | os.PathLike) else None
    if not isinstance(path, str | os.PathLike) or (old and not stat.S_ISREG(old.st_mode)):
        torch.save(obj, path, *args, **options)
        return
    target = os.path.realpath(path)  # A link stays a link, as with torch.save.
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:48]}.{os.urandom(6).hex()}.tmp")
    try:
        with FastFileWriter(temporary, config) as writer:
            if old:
                with suppress(OSError):  # Some file systems have no modes.
                    os.chmod(temporary, stat.S_IMODE(old.st_mode))
            try:
                torch.save(obj, cast(IO[bytes], writer), *args, **options)
            except BaseException:
                # A Ctrl-C can leave torch's archive open. It then writes its end from a C++
                # destructor, where the error of a closed file would abort the process.
                writer.write = len  # type: ignore[method-assign,assignment]
                raise
        os.replace(temporary, target)
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename == temporary:
            error.filename = os.fspath(path)
        raise
    sync_folder(folder)


def load(path: Any, *args: Any, **options: Any) -> Any:
    """`torch.load`, with its arguments and its defaults. `path` may be a list of parts.

    A file object, a pipe and `mmap=True` are left to `torch.load`.
    """
    import torch

    if isinstance(path, list | tuple) or (
        isinstance(path, str | os.PathLike) and os.path.isfile(path) and not options.get("mmap")
    ):
        with FastFileReader(path) as reader:
            # torch's global default may ask for a mapping, which needs a path.
            return torch.load(cast(IO[bytes], reader), *args, **{"mmap": False, **options})
    return torch.load(path, *args, **options)


def _status(path: str | os.PathLike[str]) -> os.stat_result | None:
    try:
        return os.stat(path)
    except FileNotFoundError:
        return None
