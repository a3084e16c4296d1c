"""Several optimizers behind the interface of one."""

from collections.abc import Callable, Iterator, MutableMapping, Sequence
from contextlib import ExitStack
from itertools import count, islice
from typing import Any

import torch

from ssdtable import _signals
from ssdtable._eager import eager
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.optim.base import Optimizer, ParamGroup, stepping_together

_State = dict[str, Any]


def combine(*optimizers: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Returns one optimizer that steps all of these, for trainers that take only one.

    Its param groups and state are theirs, so a scheduler on it reaches them all. A closure that is
    passed to its `step` goes only to the first optimizer. One of torch's optimizers may be made
    from all of `model.parameters()`. It then loses the Parameters that stand for these tables.
    """
    if not optimizers:
        raise InvalidValueError("combine() needs at least one optimizer")
    for optimizer in optimizers:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise InvalidTypeError(f"combine() takes optimizers, not {optimizer!r}")
    # Modules that share an optimizer name it more than once, and it must step only once.
    combined = _Combined(list(dict.fromkeys(optimizers)))
    members = _members(combined)
    if len(set(members)) < len(members):
        raise InvalidValueError(
            "combine() was given an optimizer that is also part of a combined one, so it would "
            "step twice; give all the optimizers to one call of combine()"
        )
    # An anchor in a dense optimizer too, from `model.parameters()`, would be unscaled twice.
    ours = [each for each in members if isinstance(each, Optimizer)]
    anchors = {anchor for each in ours for group in each.param_groups for anchor in group["params"]}
    for each in members:
        if each not in ours:
            _take_out(anchors, each)
    return combined


def _members(optimizer: torch.optim.Optimizer) -> list[torch.optim.Optimizer]:
    if isinstance(optimizer, _Combined):
        return [member for each in optimizer.optimizers for member in _members(each)]
    return [optimizer]


def _take_out(anchors: set[torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for index, parameter in reversed(list(enumerate(group["params"]))):
            if parameter in anchors:
                del group["params"][index]  # in place, since LBFGS keeps the list
                if "param_names" in group:
                    del group["param_names"][index]
                optimizer.state.pop(parameter, None)  # Adagrad makes its state at once


class _States(MutableMapping[Any, Any]):
    """A view of the optimizers' `state`. Each parameter's entry is in the optimizer that has it."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        self._optimizers = optimizers

    def _holding(self, key: object) -> MutableMapping[Any, Any]:
        for each in self._optimizers:
            if key in each.state:
                return each.state
        for each in self._optimizers:
            if any(key is held for group in each.param_groups for held in group["params"]):
                return each.state
        raise KeyError(key)

    def __contains__(self, key: object) -> bool:
        return any(key in each.state for each in self._optimizers)

    def get(self, key: Any, default: Any = None) -> Any:
        """Unlike indexing, it makes no entry, as with torch's `defaultdict`."""
        return self._holding(key)[key] if key in self else default

    def __getitem__(self, key: Any) -> Any:
        return self._holding(key)[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self._holding(key)[key] = value

    def __delitem__(self, key: Any) -> None:
        del self._holding(key)[key]

    def __iter__(self) -> Iterator[Any]:
        return (key for each in self._optimizers for key in each.state)

    def __len__(self) -> int:
        return sum(len(each.state) for each in self._optimizers)


class _Combined(torch.optim.Optimizer):
    """It keeps no groups or state of its own, since an optimizer replaces both when it loads."""

    def __init__(self, optimizers: Sequence[torch.optim.Optimizer]) -> None:
        first, *others = (optimizer.defaults for optimizer in optimizers)
        shared = {key: value for key, value in first.items() if all(key in d for d in others)}
        # torch's `__init__` would empty the groups and the state. This sets up only the hooks.
        self.__setstate__({"optimizers": optimizers, "defaults": shared})

    optimizers: Sequence[torch.optim.Optimizer]

    def __getstate__(self) -> _State:
        return {"optimizers": self.optimizers, "defaults": self.defaults}

    @property
    def param_groups(self) -> list[ParamGroup]:
        return [group for each in self.optimizers for group in each.param_groups]

    @param_groups.setter
    def param_groups(self, groups: list[ParamGroup]) -> None:
        for each, own in zip(self.optimizers, self._divided(groups), strict=True):
            each.param_groups = own

    @property  # type: ignore[override]
    def state(self) -> MutableMapping[Any, Any]:
        return _States(self.optimizers)

    @state.setter
    def state(self, state: MutableMapping[Any, Any]) -> None:
        entries = dict(state)
        for each in self.optimizers:
            each.state.clear()
        self.state.update(entries)

    def _divided(self, groups: Sequence[ParamGroup]) -> list[list[ParamGroup]]:
        if len(groups) != len(self.param_groups):
            raise InvalidValueError(
                f"{len(groups)} param groups were given, and the combined optimizers have "
                f"{len(self.param_groups)}; combine the same optimizers, in the same order"
            )
        rest = iter(groups)
        return [list(islice(rest, len(each.param_groups))) for each in self.optimizers]

    def add_param_group(self, param_group: ParamGroup) -> None:
        raise InvalidValueError("add the param group to one of the optimizers that were combined")

    @eager
    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        """Signal handlers wait for the whole step, except while the closure runs."""
        first, *others = self.optimizers
        ours = [each for each in self.optimizers if isinstance(each, Optimizer)]
        with ExitStack() as hold, stepping_together(ours):

            def evaluate() -> Any:
                hold.close()
                loss = closure and closure()
                hold.enter_context(_signals.held())
                return loss

            hold.enter_context(_signals.held())
            loss = first.step() if closure is None else first.step(evaluate)
            for optimizer in others:
                optimizer.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for optimizer in self.optimizers:
            optimizer.zero_grad(set_to_none)

    def state_dict(self) -> _State:
        """It has torch's own form, unless one of the optimizers has a form of its own."""
        for before in self._optimizer_state_dict_pre_hooks.values():
            before(self)
        states = [optimizer.state_dict() for optimizer in self.optimizers]
        whole = _joined(states) if all(map(_has_torchs_form, states)) else {"optimizers": states}
        for after in self._optimizer_state_dict_post_hooks.values():
            whole = whole if (changed := after(self, whole)) is None else changed
        return whole

    def load_state_dict(self, state_dict: _State) -> None:
        whole = state_dict.copy()
        for before in self._optimizer_load_state_dict_pre_hooks.values():
            whole = whole if (changed := before(self, whole)) is None else changed
        states = self._split(whole) if "param_groups" in whole else whole.get("optimizers", ())
        if len(states) != len(self.optimizers):
            raise InvalidValueError(
                f"the state is of {len(states)} combined optimizers, not {len(self.optimizers)}"
            )
        for optimizer, state in zip(self.optimizers, states, strict=True):
            optimizer.load_state_dict(state)
        for after in self._optimizer_load_state_dict_post_hooks.values():
            after(self)

    def _split(self, whole: _State) -> list[_State]:
        states, entries = [], whole["state"]
        for groups in self._divided(whole["param_groups"]):
            keys = [key for group in groups for key in group["params"] if key in entries]
            states.append({"state": {key: entries[key] for key in keys}, "param_groups": groups})
        return states


def _has_torchs_form(state: _State) -> bool:
    if state.keys() != {"state", "param_groups"}:
        return False
    keys = {key for group in state["param_groups"] for key in group["params"]}
    return keys.issuperset(state["state"])


def _joined(states: Sequence[_State]) -> _State:
    """Numbers the parameters through all the optimizers, as torch does through one's groups."""
    entries: dict[int, Any] = {}
    groups, numbers = [], count()
    for state in states:
        number_of = {key: next(numbers) for each in state["param_groups"] for key in each["params"]}
        entries |= {number_of[key]: entry for key, entry in state["state"].items()}
        groups += [
            {**group, "params": [number_of[key] for key in group["params"]]}
            for group in state["param_groups"]
        ]
    return {"state": entries, "param_groups": groups}
