"""The distributions that a row's first value is drawn from."""

import hashlib
from dataclasses import dataclass

from ssdtable._arguments import real

VERSION = 1


@dataclass(frozen=True)
class Uniform:
    """Each element is uniform between `low` and `high`."""

    low: float
    high: float

    def __post_init__(self) -> None:
        object.__setattr__(self, "low", real("low", self.low))
        object.__setattr__(self, "high", real("high", self.high, low=self.low))

    @property
    def _reach(self) -> float:
        return max(-self.low, self.high)


@dataclass(frozen=True)
class Normal:
    """Each element is normal, with this mean and standard deviation."""

    mean: float = 0.0
    std: float = 1.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "mean", real("mean", self.mean))
        object.__setattr__(self, "std", real("std", self.std, low=0))

    @property
    def _reach(self) -> float:
        return abs(self.mean) + 6.6 * self.std  # the generator's furthest draw


@dataclass(frozen=True)
class Constant:
    """Each element is `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", real("value", self.value))

    @property
    def _reach(self) -> float:
        return abs(self.value)


Init = Uniform | Normal | Constant

KINDS: dict[str, type[Init]] = {"uniform": Uniform, "normal": Normal, "constant": Constant}


def kind_of(init: Init) -> str:
    return next(kind for kind, cls in KINDS.items() if isinstance(init, cls))


def stream_key(seed: int, name: str) -> int:
    """The 64 bits that a table's initial rows and rounding noise are drawn from."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "big")
