"""A folder of a command's own within the user's store, for `bench` and `check`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import takewhile
from typing import TYPE_CHECKING

from ckptmgr.cli import output as out
from ckptmgr.errors import StorageError

if TYPE_CHECKING:
    from ckptmgr.storage.run.run import Run


@contextmanager
def own_folder(run: "Run", command: str) -> Iterator[str]:
    """A name that nothing in the run has. All below it is removed when the block ends."""
    from ckptmgr.storage.commit.removal import remove_tree

    run.backend.check_writable()
    name, root = f"ckptmgr-{command}-{os.urandom(8).hex()}", run.backend.local_path
    if run.backend.list(name):
        raise out.Failure(f"{run.backend.url_of(name)} is there already. Try again")
    absent = list(
        takewhile(lambda p: not os.path.lexists(p), (root, *root.parents) if root else ())
    )
    try:
        yield name
    finally:
        try:
            remove_tree(run.catalog, name)
            if run.backend.list(name, recursive=True):
                raise StorageError("its files are still listed")
        except StorageError as error:
            out.note(f"warning: Could not remove {run.backend.url_of(name)}: {error}")
        for folder in absent:
            with suppress(OSError):  # Someone else has put something there meanwhile.
                folder.rmdir()
