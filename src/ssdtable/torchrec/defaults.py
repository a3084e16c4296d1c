"""The defaults of the class that was given to `apply_optimizer_in_backward`.

Tables on SSD take them, as an unsharded model does. TorchRec drops them, so its own fused tables
take FBGEMM's.
"""

import inspect
import warnings
from collections.abc import Mapping
from typing import Any

from ssdtable.errors import SsdtableWarning
from ssdtable.fbgemm.settings import DEFAULTS

_FBGEMM_NAMES = {"lr": "learning_rate", "eps": "eps"}


def class_defaults(chosen: type | None) -> dict[str, float]:
    """Returns them by FBGEMM's names."""
    parameters = inspect.signature(chosen).parameters if chosen else {}
    return {
        _FBGEMM_NAMES[name]: parameter.default
        for name, parameter in parameters.items()
        if name in _FBGEMM_NAMES and isinstance(parameter.default, float)
    }


class Defaults:
    """Warns, once for each setting, if it defaults to two values in one model."""

    def __init__(self) -> None:
        self._on_ssd: dict[str, tuple[str, float]] = {}  # by setting: a table, and its value
        self._stock: dict[str, str] = {}  # by setting: a table

    def note(self, table: str, on_ssd: bool, chosen: type | None, given: Mapping[str, Any]) -> None:
        """Takes a table that is trained in the backward pass, with its fused parameters."""
        own = class_defaults(chosen)
        has_eps = "SGD" not in getattr(given.get("optimizer"), "name", "SGD")
        for name, key in _FBGEMM_NAMES.items():
            if key in given or self._differs(key) or (key == "eps" and not has_eps):
                continue
            if own.get(key) == DEFAULTS[key]:  # the table gets that value wherever it is
                continue
            if not on_ssd:
                self._stock.setdefault(key, table)
            elif key in own:
                self._on_ssd.setdefault(key, (table, own[key]))
            if self._differs(key):
                ours, value = self._on_ssd[key]
                warnings.warn(
                    f'{name} was left out, so it is {value} for table "{ours}" on SSD (the default '
                    f"of its optimizer's class) but {DEFAULTS[key]} for the stock table "
                    f'"{self._stock[key]}" (the default of FBGEMM); give {name} to '
                    "apply_optimizer_in_backward",
                    SsdtableWarning,
                    stacklevel=1,
                )

    def _differs(self, key: str) -> bool:
        return key in self._on_ssd and key in self._stock
