"""The features that a checkpoint can require of its reader, beyond format 1."""

from dataclasses import dataclass

from ckptmgr.errors import UnsupportedFormatError


@dataclass(frozen=True, kw_only=True)
class Feature:
    """A checkpoint requires this feature if it holds any of these tags or dtypes.

    One with neither is about how files are stored, and `features_of` looks for it by its name.
    """

    tags: tuple[str, ...] = ()
    dtypes: tuple[str, ...] = ()


# By the name that stands in a manifest's `requires`. Every tag and dtype that format 1 lacks
# belongs to an entry, which a test checks. An entry never changes once it is released: a reader
# that knows a name must know all that it covers.
FEATURES: dict[str, Feature] = {
    "keyed_values": Feature(tags=("keyed",)),
    "key_unions": Feature(tags=("union",)),
    "unsynced_tensors": Feature(tags=("unsynced",)),
    "bytes_io": Feature(tags=("bytes_io",)),
    "instances": Feature(tags=("instance",)),
    "omegaconf": Feature(tags=("omegaconf",)),
    "prepared_loaders": Feature(tags=("prepared",)),
    "quantized_tensors": Feature(tags=("quantized",)),
    "tensor_subclasses": Feature(tags=("subclass", "subclass_shards")),
    "torch_version": Feature(tags=("torch_version",)),
    "trainable": Feature(tags=("trainable",)),
    "zstd": Feature(),
}


def unsupported(where: str, what: str) -> UnsupportedFormatError:
    """The error for something intact that a later version wrote. `what` starts with a verb."""
    return UnsupportedFormatError(
        f"{where} {what}, which this ckptmgr does not know. Upgrade ckptmgr to load it."
    )
