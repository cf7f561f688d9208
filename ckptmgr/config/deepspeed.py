"""Reads JSON files, and finds our settings among the others of a DeepSpeed config."""

import json
import logging
import os
import re
from collections.abc import Collection, Mapping
from typing import Any

from ckptmgr.config.values import flag, nearest
from ckptmgr.errors import ConfigError

logger = logging.getLogger(__name__)

# DeepSpeed's keys that ckptmgr accepts and ignores, by block.
_UNUSED = {
    "": {"load_universal", "use_node_local_storage", "parallel_write"},
    # Older releases had this in place of intra_op_parallelism, and Lightning still writes it.
    "aio": {"thread_count"},
}
# Any of these keys at the top level marks the file as a whole DeepSpeed config.
_DEEPSPEED_KEYS = {
    "checkpoint",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "gradient_clipping",
    "steps_per_print",
    "wall_clock_breakdown",
    "zero_optimization",
    "optimizer",
    "scheduler",
    "fp16",
    "bf16",
}
# An unknown key that is this similar to one of ours counts as a misspelling of it.
_MISSPELT = 0.8
_STRING = r'"(?:[^"\\]|\\.)*"'
_COMMENT = re.compile(_STRING + r"|(?://|#)[^\r\n]*|/\*[\s\S]*?\*/")
_TRAILING_COMMA = re.compile(_STRING + r"|,(?=\s*[}\]])")


def read_json(path: str | os.PathLike[str]) -> Any:
    """The content of a JSON file in UTF-8, UTF-16 or UTF-32, with or without a BOM.

    Comments and trailing commas are allowed, as in DeepSpeed.
    """
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read()
        text = data.decode(json.detect_encoding(data))
        text = _TRAILING_COMMA.sub(_blank, _COMMENT.sub(_blank, text))
        return json.loads(text, object_pairs_hook=_without_repeats)
    except OSError as error:
        raise ConfigError(f"cannot read this config file ({error.strerror})") from error
    except json.JSONDecodeError as error:
        raise ConfigError(
            f"not valid JSON at line {error.lineno}, column {error.colno} ({error.msg}); "
            "the file must hold one object, with keys and strings in double quotes"
        ) from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"not text at byte {error.start}; save it as UTF-8") from None


def _blank(match: re.Match[str]) -> str:
    """Keep a string. Turn anything else into spaces, so that errors still name the right place."""
    return match[0] if match[0].startswith('"') else re.sub(r"[^\n]", " ", match[0])


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    block: dict[str, Any] = {}
    for key, value in pairs:
        if block.setdefault(key, value) is not value and block[key] != value:
            raise ConfigError(f"{key} is given twice, as {block[key]!r} and {value!r}; keep one")
    return block


def our_part(config: Mapping[Any, Any], keys: Collection[str]) -> dict[Any, Any]:
    """The "checkpoint" block, merged with the top-level keys that are in `keys` or resemble one.

    A key that is neither ours nor recognizably DeepSpeed's stays in, for the caller to refuse.
    """
    block = config.get("checkpoint")
    if not isinstance(block, Mapping | None):
        raise ConfigError(f"checkpoint is {block!r}, but must be a block of settings")
    ours = dict(block or {})
    whole = not _DEEPSPEED_KEYS.isdisjoint(config)
    for key, value in config.items():
        if key == "checkpoint" or (value is None and key in keys):
            continue
        guess = nearest(key, [*keys, "checkpoint"], cutoff=_MISSPELT)
        if guess == "checkpoint":
            raise ConfigError(f"unknown key {key!r}; did you mean 'checkpoint'?")
        if guess is None and (whole or isinstance(value, Mapping)) and key not in _UNUSED[""]:
            logger.debug("Ignoring %r, which is not about checkpoints", key)
        elif ours.get(key) in (None, value):
            ours[key] = value
        else:
            raise ConfigError(f'{key} is set both at the top and in "checkpoint"; keep one')
    return ours


def is_ignored(block: str, key: Any, value: Any) -> bool:
    """Whether `key` is a DeepSpeed setting in `block` that is safe to ignore."""
    if (block, key) == ("aio", "use_gds"):
        try:
            wanted = value is not None and flag(value)
        except ValueError as error:
            raise ConfigError(f"aio.use_gds is {value!r}, but {error}") from None
        if wanted:
            raise ConfigError("aio.use_gds: GPUDirect Storage is not supported; set it to false")
        return True
    if key not in _UNUSED.get(block, ()):
        return False
    hint = ". To save to each node's own disk, pass node_local=True to the manager"
    logger.info(
        "Ignoring %s.%s, which only DeepSpeed uses%s",
        block or "checkpoint",
        key,
        hint if key == "use_node_local_storage" else "",
    )
    return True
