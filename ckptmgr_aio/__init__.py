"""Bytes between memory and a local disk, fast."""
