"""File systems of fsspec's that need no server. Importing this registers them."""

import fsspec
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem


class OtherFileSystem(LocalFileSystem):
    """Stands for a file system of fsspec's that has no driver of ours."""

    protocol = "other"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("other://").rstrip("/")


class ArrowFileSystem(ArrowFSWrapper):
    """The driver of hdfs://, over Arrow's local file system in place of Hadoop's."""

    protocol = "arrow"

    def __init__(self, **options):
        import pyarrow.fs

        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


fsspec.register_implementation("other", OtherFileSystem, clobber=True)
fsspec.register_implementation("arrow", ArrowFileSystem, clobber=True)
