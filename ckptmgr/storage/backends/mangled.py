"""Spots a URL that `abspath`, `join`, pathlib, quotes or a space have turned into a local path.

Taken as it is, such a path puts a run into a folder named `s3:` on a disk that may not outlive the
job, and a resume elsewhere finds nothing.
"""

import logging
import os
import re
from collections.abc import Collection

from ckptmgr.errors import ConfigError
from ckptmgr.format.manifest import MANIFEST

logger = logging.getLogger(__name__)

# A scheme at the end of a folder's name, and the second slash if that has survived.
_SCHEME = re.compile(r"(?<![\w+.-])([A-Za-z][\w+.-]*):(?:(//)|(?=[/\\]|\Z))")
# What is left in front of an absolute path that was quoted or padded.
_STRAY = re.compile(r"(?:\A|/)([\s'\"]+)/")
# A home folder that `abspath`, `join`, a quote or a space has kept from being expanded.
_HOME = re.compile(r"(?:(?<!:/)/|\A(?!~))([\s'\"]*~)/")
_NUMBERED = re.compile(r".+\.[0-9]+", re.DOTALL)


def mangling_in(path: str, backends: Collection[str] = ()) -> str | None:
    """What shows that a local path was meant as another. It quotes nothing that may be secret."""
    for match in _SCHEME.finditer(path):
        if match[2] or _is_scheme(match[1].lower(), backends):
            return f"has a folder named '{match[1]}:', so it was a {match[1].lower()}:// URL once"
    if stray := _STRAY.search(path):
        return f"has a folder named {stray[1]!r}, as a stray quote or space leaves it"
    if home := _HOME.search(path):
        return f"has a folder named {home[1]!r}, where the home folder was meant"
    return None


def refuse_mangled(given: str, folder: str, backends: Collection[str]) -> None:
    """Raise if the path `given`, which leads to the local `folder`, is mangled and holds no run."""
    sign = mangling_in(given, backends) or mangling_in(folder, backends)
    if sign is None:
        return
    if not _holds_a_run(folder):
        raise ConfigError(
            f"The path is a local one, but it {sign}. Pass a URL or a path with ~ as a plain "
            "string, with no quotes or spaces around it, and not through abspath, join or pathlib"
        )
    logger.warning(
        "%s is on this machine's disk, but it %s. It holds checkpoints, so the run goes on there. "
        "To move it, copy it with `ckptmgr cp`, and then correct the path",
        *(folder, sign),
    )


def _is_scheme(name: str, backends: Collection[str]) -> bool:
    import fsspec  # On demand: an ordinary local path needs no driver.

    return name in backends or name in fsspec.registry or name in fsspec.available_protocols()


def _holds_a_run(folder: str) -> bool:
    """Under any prefix, or as one checkpoint's own folder. A folder of logs alone is no run."""
    try:
        names = os.listdir(folder)
    except OSError:
        return False
    return MANIFEST in names or any(
        os.path.exists(os.path.join(folder, name, MANIFEST))
        for name in filter(_NUMBERED.fullmatch, names)
    )
