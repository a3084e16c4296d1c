"""What all table optimizers share: their place in torch's protocol, decay and clipping."""

import math
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, Protocol

import torch

from ssdtable import _core
from ssdtable._arguments import real
from ssdtable.errors import InvalidValueError
from ssdtable.store.manifest import LAST_STEP, Layout, StoredTable

ParamGroup = dict[str, Any]


class Trainer(Protocol):
    def step(self) -> None: ...


class Optimizer(torch.optim.Optimizer):
    """The base of the table optimizers. Each table of each module that it is given to becomes a
    param group, with the table's `name`, so make schedulers after the modules.

    Args:
        lr: The learning rate.
        weight_decay: Adds `weight_decay * row` to the gradient, for a step's rows alone.
        decoupled_weight_decay: Instead, multiplies the row by `1 - lr * weight_decay` first.
        max_gradient: Clamps each element of a row's summed gradient to plus or minus this.
    """

    _rule: ClassVar[_core.Optimizer]

    def __init__(
        self,
        lr: float,
        weight_decay: float,
        decoupled_weight_decay: bool,
        max_gradient: float | None,
        **own: object,
    ) -> None:
        defaults = {
            "lr": real("lr", lr, 0),
            "weight_decay": real("weight_decay", weight_decay, 0),
            "decoupled_weight_decay": bool(decoupled_weight_decay),
            "max_gradient": None if max_gradient is None else real("max_gradient", max_gradient, 0),
            **own,
        }
        super().__init__([{"params": []}], defaults)
        # Weak, so that an optimizer does not keep a module's store open.
        self._trainers: list[weakref.ref[Trainer]] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.setdefault("_trainers", [])  # a copy trains nothing until it is given modules

    def _fields(self, dim: int) -> Layout:
        """The state of a row, in the order of csrc/kernels/optimizers.h."""
        return ()

    def _layout(self, dim: int) -> Layout:
        return (*self._fields(dim), LAST_STEP)

    def _coefficients(self, group: ParamGroup, lr: float, step: int) -> dict[str, float]:
        """The rule's own members of `TableStep`, for a table's `step`th step, counting from 1."""
        raise NotImplementedError

    def _bind(self, trainer: Trainer, anchors: dict[str, torch.nn.Parameter]) -> int:
        """Adds a param group for each table. Returns the index of the first."""
        self._trainers.append(weakref.ref(trainer))
        for name, anchor in anchors.items():
            self.param_groups.append({"params": [anchor], "name": name, **self.defaults})
        return len(self.param_groups) - len(anchors)

    def _table_step(self, index: int, table: StoredTable) -> _core.TableStep:
        group, number = self.param_groups[index], table.step + 1
        lr, decay, limit = float(group["lr"]), group["weight_decay"], group["max_gradient"]
        for name, value in group.items():  # a scheduler or a user may have changed any
            if isinstance(value, float | torch.Tensor) and not math.isfinite(value):
                raise InvalidValueError(
                    f'{name} is {value} for table "{table.table.name}"; it must be finite'
                )
        decoupled = group["decoupled_weight_decay"]
        return _core.TableStep(
            table.stream,
            number,
            max_gradient=math.inf if limit is None else limit,
            l2=0.0 if decoupled else decay,
            shrink=1 - lr * decay if decoupled else 1.0,
            **self._coefficients(group, lr, number),
        )

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates the rows that have a gradient. Modules with `fused=True` have none."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for reference in self._trainers:
            if trainer := reference():
                trainer.step()
        return loss

    # torch's own versions of the next two import its compiler, which takes over a second.

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for anchor in group["params"]:
                if set_to_none:
                    anchor.grad = None
                elif anchor.grad is not None:
                    anchor.grad.zero_()

    def add_param_group(self, param_group: ParamGroup) -> None:
        if param_group["params"] != []:
            raise InvalidValueError(
                f"{type(self).__name__} trains ssdtable's modules alone: pass it to one as "
                "optimizer=, and use a torch optimizer for other parameters"
            )
