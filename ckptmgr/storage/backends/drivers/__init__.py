"""One driver for each protocol. A driver is itself a Backend, and is imported on first use."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from ckptmgr.config import CheckpointConfig
from ckptmgr.errors import ConfigError
from ckptmgr.storage.backends.base import Backend
from ckptmgr.storage.backends.paths import scheme_of

# The module, its class, and what to install for it.
_S3 = ("s3", "S3Driver", '"ckptmgr[s3]", or in its source folder pip install ".[s3]"')
_GCS = ("gcs", "GCSDriver", '"ckptmgr[gcs]", or in its source folder pip install ".[gcs]"')
_AZURE = (
    "azure",
    "AzureDriver",
    '"ckptmgr[azure]", or in its source folder pip install ".[azure]"',
)
_SFTP = ("sftp", "SFTPDriver", "paramiko")
_GENERIC = ("generic", "GenericDriver", "fsspec")
_DRIVERS = {
    None: ("mount", "MountDriver", "ckptmgr"),
    "memory": ("memory", "MemoryDriver", "fsspec"),
    **dict.fromkeys(("s3", "s3a"), _S3),
    **dict.fromkeys(("gs", "gcs"), _GCS),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
    **dict.fromkeys(("sftp", "ssh"), _SFTP),
}


def open_driver(
    url: str, storage_options: Mapping[str, Any], config: CheckpointConfig, must_rename: bool
) -> Backend:
    scheme = scheme_of(url)
    module, name, requirement = _DRIVERS.get(scheme, _GENERIC)
    try:
        cls = getattr(import_module(f"{__name__}.{module}"), name)
    except ImportError as error:
        raise ConfigError(
            f"{scheme}:// needs a driver that cannot be imported ({error}). "
            f"Run pip install {requirement}"
        ) from error
    driver: Backend = cls(url, storage_options, config)
    if must_rename and not driver.renames:
        raise ConfigError(
            f"{driver.url} has no atomic rename, so the backend 'rename' cannot publish there. "
            "Use the backend 'object'"
        )
    return driver
