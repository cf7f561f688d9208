"""paramiko's private names."""

from typing import Any

_SSH_FXP_EXTENDED = 200


def fsync(sftp: Any, file: Any) -> None:
    """Send OpenSSH's fsync extension, for which paramiko has no public call."""
    if not hasattr(sftp, "_request"):  # Skipping it would acknowledge a save that is not durable.
        raise RuntimeError(
            "this version of paramiko has no `SFTPClient._request`, which ckptmgr needs to sync "
            "files. Upgrade ckptmgr, or install an older paramiko"
        )
    sftp._request(_SSH_FXP_EXTENDED, "fsync@openssh.com", file.handle)
