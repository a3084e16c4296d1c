"""Where a row's first value comes from: a distribution, or files."""

import hashlib
from dataclasses import asdict, dataclass
from typing import Any

from ssdtable._arguments import real
from ssdtable.store.tensors import from_files
from ssdtable.store.tensors.from_files import FromFiles

VERSION = 1


@dataclass(frozen=True)
class Uniform:
    """This init draws each value of an initial row uniformly between `low` and `high`."""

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
    """This init draws each value of an initial row from a normal distribution."""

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
    """This init sets each value of an initial row to `value`."""

    value: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "value", real("value", self.value))

    @property
    def _reach(self) -> float:
        return abs(self.value)


Distribution = Uniform | Normal | Constant
Init = Distribution | FromFiles

_KINDS: dict[str, type[Distribution]] = {"uniform": Uniform, "normal": Normal, "constant": Constant}
_FILES = "files"


def kind_of(init: Distribution) -> str:
    return next(kind for kind, cls in _KINDS.items() if isinstance(init, cls))


def computed_part(init: Init) -> Distribution:
    """Returns the distribution of the rows that no file has."""
    return Constant() if isinstance(init, FromFiles) else init


def to_json(init: Init) -> dict[str, Any]:
    if isinstance(init, FromFiles):
        return {"kind": _FILES, **from_files.to_json(init)}
    return {"kind": kind_of(init), **asdict(init)}


def from_json(data: dict[str, Any]) -> Init:
    parameters = dict(data)
    kind = parameters.pop("kind")
    return from_files.from_json(parameters) if kind == _FILES else _KINDS[kind](**parameters)


def stream_key(seed: int, name: str) -> int:
    """Returns the 64 bits that a table's initial rows and rounding noise are drawn from."""
    return int.from_bytes(hashlib.sha256(f"{seed}:{name}".encode()).digest()[:8], "big")
