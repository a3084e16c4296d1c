"""What all table optimizers share: their place in torch's protocol, decay and clipping."""

import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, Protocol

import torch
from torch.nn import Parameter

from ssdtable import _core
from ssdtable._arguments import real
from ssdtable.errors import InvalidValueError
from ssdtable.optim.step import Share, take_step
from ssdtable.store.fields import LAST_STEP, Layout

ParamGroup = dict[str, Any]


class Team(Protocol):
    def agree(self, stepping: Sequence["Trainer"]) -> None:
        """Raises unless every rank is about to take the same step in its copies of the modules."""


class Trainer(Protocol):
    @property
    def team(self) -> Team | None:
        """It is None unless the module is replicated."""

    def share(self) -> Share | None:
        """Returns the module's part of a step, if it has a gradient."""


class Optimizer(torch.optim.Optimizer):
    """This is the base of the table optimizers. Give one to a module as `optimizer=`.

    Each of the module's tables then becomes a param group, whose "name" is the table's. So make
    learning-rate schedulers after the modules.

    Args:
        lr: This is the learning rate.
        weight_decay: A step adds `weight_decay * row` to the gradient of each row that it updates.
        decoupled_weight_decay: If it is true, a step leaves the gradient alone, and instead
            multiplies the row by `1 - lr * weight_decay` before the update.
        max_gradient: Each element of a row's summed gradient is clamped to plus or minus this.
    """

    _rule: ClassVar[_core.Optimizer]
    _steps_for: Sequence["Optimizer"] | None = None  # see `stepping_together`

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
        """Returns the state of a row, in the order of csrc/kernels/optimizers.h."""
        return ()

    def _coefficients(self, group: ParamGroup, lr: float, step: int) -> dict[str, float]:
        """Returns the rule's own members of `TableStep`, for a table's `step`th step from 1."""
        raise NotImplementedError

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Updates the rows that have a gradient, in all its modules or in none.

        It does nothing for a module with `fused=True`, whose rows `backward()` has updated already.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        optimizers = [self] if self._steps_for is None else self._steps_for
        trainers = [trainer for each in optimizers for ref in each._trainers if (trainer := ref())]
        for team in {each.team for each in trainers if each.team}:
            team.agree([each for each in trainers if each.team is team])
        if shares := [share for each in trainers if (share := each.share())]:
            take_step(shares)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Returns its settings. The rows' state is in the store, so each table's entry is empty."""
        # torch's distributed checkpoint requires an entry for every parameter.
        saved = super().state_dict()
        for group in saved["param_groups"]:
            saved["state"].update({key: {} for key in group["params"]})
        return saved

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes the settings from a `state_dict()`. The rows' state is loaded with the module."""
        super().load_state_dict({**state_dict, "state": {}})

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


def rule_of(optimizer: Optimizer) -> _core.Optimizer:
    return optimizer._rule


def own_fields(optimizer: Optimizer, dim: int) -> Layout:
    """Returns the fields of state that the optimizer's rule keeps for a row."""
    return optimizer._fields(dim)


def state_fields(optimizer: Optimizer | None, dim: int) -> Layout:
    """Returns all the fields that are stored after a row that the optimizer trains."""
    return (*optimizer._fields(dim), LAST_STEP) if optimizer else ()


@contextmanager
def stepping_together(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """Makes the last of the optimizers update the rows of them all, in one step."""
    try:
        for each in optimizers:
            each._steps_for = optimizers if each is optimizers[-1] else ()
        yield
    finally:
        for each in optimizers:
            each._steps_for = None


class Binding:
    """A module's place in its optimizer: a param group for each of its tables."""

    def __init__(
        self, optimizer: Optimizer, trainer: Trainer, anchors: dict[str, Parameter]
    ) -> None:
        self.rule = optimizer._rule
        self._optimizer, self._first = optimizer, len(optimizer.param_groups)
        optimizer._trainers.append(weakref.ref(trainer))
        for name, anchor in anchors.items():
            optimizer.param_groups.append({"params": [anchor], "name": name, **optimizer.defaults})

    def replace_anchors(self, anchors: Sequence[Parameter]) -> None:
        for index, anchor in enumerate(anchors, self._first):
            self._optimizer.param_groups[index]["params"] = [anchor]

    def settings(self, index: int) -> ParamGroup:
        """Returns the settings of the module's `index`th table that decide a step, as numbers."""
        group = self._optimizer.param_groups[self._first + index]
        both = ((key, group.get(key)) for key in self._optimizer.defaults)
        return {key: each.item() if torch.is_tensor(each) else each for key, each in both if each}

    def table_step(self, index: int, name: str, stream: _core.Stream, step: int) -> _core.TableStep:
        """Returns the kernels' settings for the module's `index`th table, at its `step`th step."""
        group = self._optimizer.param_groups[self._first + index]
        lr, decay, limit = float(group["lr"]), group["weight_decay"], group["max_gradient"]
        for key, value in group.items():  # a scheduler or a user may have changed any
            if isinstance(value, (float, torch.Tensor)) and not math.isfinite(value):
                raise InvalidValueError(f'{key} is {value} for table "{name}"; it must be finite')
        decoupled = group["decoupled_weight_decay"]
        return _core.TableStep(
            stream,
            step,
            max_gradient=math.inf if limit is None else limit,
            l2=0.0 if decoupled else decay,
            shrink=1 - lr * decay if decoupled else 1.0,
            **self._optimizer._coefficients(group, lr, step),
        )
