"""How a job keeps its requests to a store within what one prefix of a bucket takes."""

from ckptmgr.config import MIB, CheckpointConfig

# Up to so many ranks have `max_requests` in flight each. More ranks divide that among them.
_FULL_RANKS = 128
# A shard grows by its first size for each so many ranks.
_RANKS_PER_STEP = 64
# With its header, such a shard still goes in one request.
_LARGEST_SHARD = 127 * MIB


def requests_in_flight(config: CheckpointConfig, ranks: int) -> int:
    """The most requests that each of `ranks` may have under way in a call that they all make."""
    return max(config.max_requests * _FULL_RANKS // max(ranks, _FULL_RANKS), 1)


def shard_size(config: CheckpointConfig, ranks: int, *, is_local: bool) -> int:
    """A disk is fastest with few files. One request should carry a shard, and many be in flight.

    A larger job gets larger shards, and so makes fewer requests for each byte. A shard is
    compressed whole in memory, by one core, so then a disk gets the same shards as a bucket.
    """
    if config.shard_size is not None and config.compression:
        return min(config.shard_size, max(config.memory_budget // 4, MIB))
    if config.shard_size is not None:
        return config.shard_size
    if is_local and not config.compression:
        return 256 * MIB
    small = max(min(32 * MIB, config.memory_budget // 16), MIB)
    grown = min(small * (ranks // _RANKS_PER_STEP), config.memory_budget // 8, _LARGEST_SHARD)
    return max(small, grown)
