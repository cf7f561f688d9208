"""One driver for each protocol. A driver is itself a Backend, and is imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import scheme_of

# The module, its class, and what to install for it.
_S3 = ("s3", "S3Driver", '".[s3]"')
_GCS = ("gcs", "GCSDriver", '".[gcs]"')
_AZURE = ("azure", "AzureDriver", '".[azure]"')
_SFTP = ("sftp", "SFTPDriver", "paramiko")
_GENERIC = ("generic", "GenericDriver", "fsspec")
_DRIVERS: dict[str | None, tuple[str, str, str]] = {
    None: ("mount", "MountDriver", "ckptmgr"),
    "memory": ("memory", "MemoryDriver", "fsspec"),
    "s3": _S3,
    "s3a": _S3,
    "gs": _GCS,
    "gcs": _GCS,
    "az": _AZURE,
    "abfs": _AZURE,
    "abfss": _AZURE,
    "sftp": _SFTP,
    "ssh": _SFTP,
}


def open_driver(
    url: str, storage_options: Mapping[str, Any], config: CheckpointConfig, must_rename: bool
) -> Backend:
    scheme = scheme_of(url)
    module, name, requirement = _DRIVERS.get(scheme, _GENERIC)
    try:
        cls = getattr(import_module(f"{__package__}.{module}"), name)
    except ImportError as error:
        where = " in ckptmgr's source folder" if "[" in requirement else ""
        raise ConfigError(
            f"{scheme}:// needs a driver that cannot be imported ({error}). "
            f"Run pip install {requirement}{where}"
        ) from error
    driver: Backend = cls(url, storage_options, config)
    if must_rename and not driver.renames:
        raise ConfigError(
            f"{driver.url} has no atomic rename, so the backend 'rename' cannot publish there. "
            "Use the backend 'object'"
        )
    driver.renames = must_rename
    return driver
