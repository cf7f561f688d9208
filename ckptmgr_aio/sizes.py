"""Parses and prints sizes such as "64MiB" or "1.5 GB"."""

import re
from fractions import Fraction

_SIZE = re.compile(
    r"\s*((?:\d[\d_]*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*(?:([kmgt])(ib?|b)?|b|bytes?)?\s*",
    re.IGNORECASE | re.ASCII,
)


def parse_size(text: str) -> int:
    """Bytes in "4096", "64e6", "1.5 GiB" or "64MB". As in dd, MB is 10**6 and M is 2**20."""
    match = _SIZE.fullmatch(text)
    if match is None:
        raise ValueError(f"{text!r} is not a size such as 4096, 64e6, 64MB or 64MiB")
    number, prefix, suffix = match.groups("")
    amount = Fraction(number.replace("_", ""))
    if not prefix:
        if amount % 1:
            raise ValueError(f"{text!r} is not a whole number of bytes")
        return int(amount)
    base: int = 1000 if suffix.lower() == "b" else 1024
    return int(amount * base ** ("kmgt".index(prefix.lower()) + 1))


def format_size(nbytes: int) -> str:
    """The shortest exact form that `parse_size` reads back."""
    for shift, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if nbytes and not nbytes % (1 << shift):
            return f"{nbytes >> shift}{unit}"
    return str(nbytes)
