"""Turns cells of text into ids and rows, and says which cell is at fault if one is."""

from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from ssdtable._arguments import INT64_MIN
from ssdtable.formats import cells
from ssdtable.store.arrays import Ids
from ssdtable.store.tensors.problems import option

# Makes the error for a problem with one of the rows at hand, given its place among them.
Fault = Callable[[str, int], Exception]


def numbers(values: list[str], dim: int, comma: bool, fault: Fault) -> NDArray[np.float64]:
    """Returns `[n, dim]` numbers. `comma` says that a comma is the decimal point."""
    # Python would also read "1_000".
    table = str.maketrans({",": ".", ".": "!", "_": "!"} if comma else {"_": "!"})
    pointed = "\0".join(values).translate(table).split("\0")
    with suppress(ValueError):
        if len(pointed) == len(values):
            return np.array(pointed, np.float64).reshape(-1, dim)
    at = next(at for at, value in enumerate(values) if not _is_float(value.translate(table)))
    value = values[at].strip()
    problem = f'is "{value:.40}", which is not a number' if value else "is empty"
    if cells.is_number(value):
        problem += f" in a file with decimal {'commas' if comma else 'points'}"
    raise fault(f"value {at % dim + 1} of {dim} {problem}", at // dim)


def _is_float(value: str) -> bool:
    with suppress(ValueError):
        return float(value) is not None
    return False


def vectors(packed: Sequence[str], dim: int, fault: Fault) -> NDArray[np.float64]:
    """Returns `[n, dim]` numbers from cells that hold a vector each."""
    values = []
    for at, cell in enumerate(packed):
        if len(found := cells.items(cell)) != dim:
            raise fault(f"it has {len(found)} values, not {dim}", at)
        values += found
    return numbers(values, dim, False, fault)


def ids(labels: Sequence[str], fault: Fault) -> Ids:
    """A uint64 keeps its bits."""
    found = []
    for at, cell in enumerate(labels):
        if (number := cells.integer_id(cell.strip())) is None or not INT64_MIN <= number < 2**64:
            advice = f"try {option('string_ids', True)}"
            if cells.TOTAL.fullmatch(cell.strip()):
                advice = "if this is a row of totals, delete it"
            problem = f'the id "{cell:.40}" is not a 64-bit integer; {advice}'
            raise fault(problem if cell else "the id is empty", at)
        found.append(number % 2**64)
    return np.array(found, np.uint64).view(np.int64)
