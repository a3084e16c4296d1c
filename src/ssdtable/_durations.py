"""Lengths of time as people write them."""

import re
from datetime import timedelta

from ssdtable.errors import InvalidTypeError, InvalidValueError

Duration = str | timedelta

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
# The unit is in lower case alone, since "3M" could mean months, and rows that expire are gone.
_DURATION = re.compile(rf"(\d{{1,20}}(?:\.\d{{1,20}})?) ?([{''.join(_SECONDS)}])", re.ASCII)
_ADVICE = 'write a number and one of s, m, h, d or w, as in "30d"'


def parse_duration(name: str, duration: Duration) -> float:
    """Returns the seconds in a `timedelta`, or in a string such as "30d" or "1.5h"."""
    if isinstance(duration, timedelta):
        seconds = duration.total_seconds()
    elif not isinstance(duration, str):
        raise InvalidTypeError(f"{name} is {duration!r:.80}; pass a timedelta, or {_ADVICE}")
    elif match := _DURATION.fullmatch(duration.strip()):
        seconds = float(match[1]) * _SECONDS[match[2]]
    else:
        raise InvalidValueError(f"{name} is {duration!r:.80}, which is not a duration; {_ADVICE}")
    if seconds <= 0:
        raise InvalidValueError(f"{name} is {duration!r}; it must be more than zero")
    return seconds
