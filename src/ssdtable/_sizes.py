"""Byte sizes as people write them."""

import re
from fractions import Fraction

from ssdtable._arguments import integer
from ssdtable.errors import InvalidValueError

Size = int | str

KIB, MIB, GIB = 2**10, 2**20, 2**30

_PREFIXES = "KMGTPE"
# Size-parsing libraries guess at anything ("12 monkeys" is 12 MB), and a budget must be exact.
_SIZE = re.compile(rf"(\d{{1,20}}(?:\.\d{{1,20}})?)\s*(?:([{_PREFIXES}])(I?))?B?", re.ASCII)


def parse_size(name: str, size: Size, minimum: int = 1) -> int:
    """Bytes from an int or a string: "512MiB" counts in powers of 1024, "2GB" in powers of 1000."""
    count = size
    if isinstance(size, str):
        match = _SIZE.fullmatch(" ".join(size.split()).upper())
        if not match:
            raise InvalidValueError(
                f'{name} is {size!r}, which is not a size; write bytes, or as in "512MiB" or "2GB"'
            )
        number, prefix, binary = match.groups()
        power = _PREFIXES.index(prefix) + 1 if prefix else 0
        count = int(Fraction(number) * (1024 if binary else 1000) ** power)
    if isinstance(count, int) and not isinstance(count, bool) and count < minimum:
        raise InvalidValueError(
            f"{name} is {size!r}, which is too small; the minimum is {minimum} bytes"
            + (f" ({format_size(minimum)})" if minimum >= KIB else "")
        )
    return integer(name, count, minimum)


def format_size(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, len(_PREFIXES))
    return f"{count / 1024**power:.1f} {_PREFIXES[power - 1]}iB" if power else f"{count:.0f} B"
