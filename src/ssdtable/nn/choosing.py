"""Decides which of a model's embedding modules `offload` moves."""

import warnings
from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import nn

from ssdtable.errors import InvalidValueError, SsdtableWarning
from ssdtable.nn import offloaded
from ssdtable.nn.module import TableModule
from ssdtable.nn.offloaded import TorchModule
from ssdtable.nn.window import Window
from ssdtable.store.table import DTYPES


class Chosen(NamedTuple):
    """The modules of one table. There are several if they hold the same weight."""

    modules: dict[str, TorchModule]  # by dotted name

    @property
    def first(self) -> TorchModule:
        return next(iter(self.modules.values()))


def choose(
    model: nn.Module, min_bytes: int, exclude: Collection[str], named: Collection[str]
) -> dict[str, Chosen]:
    """Returns the tables to make, by name. `named` are the modules that `init=` names."""
    found = {
        name: each
        for name, each in model.named_modules()
        if isinstance(each, TorchModule) and not isinstance(each, TableModule)
    }
    for argument, names in (("exclude", exclude), ("init", named)):
        if unknown := set(names) - found.keys():
            raise InvalidValueError(
                f'{argument} names "{min(unknown)}", and the model has {list(found)}'
            )
    alike: dict[object, dict[str, TorchModule]] = {}
    for name, module in found.items():
        if name not in exclude and module.weight.nbytes >= max(1, min_bytes):
            if reason := _obstacle(module):
                _notice(f'offload leaves "{name}" in memory, because {reason}')
            else:
                alike.setdefault(_identity(module.weight), {})[name] = module
    twins: dict[nn.Module, object] = {
        module: key for key, modules in alike.items() for module in modules.values()
    }
    chosen, tied = {}, _tied(model, twins)
    for modules in alike.values():
        if any((module, module.weight) in tied for module in modules.values()):
            for name in modules:
                reason = "its weight is tied to another layer's"
                _notice(f'offload leaves "{name}" in memory, because {reason}')
        else:
            chosen[next(iter(modules)) or "weight"] = Chosen(modules)
    if not chosen:
        _notice("offload found no embedding module to move, so the model is unchanged")
    return chosen


def _notice(message: str) -> None:
    warnings.warn(message, SsdtableWarning, stacklevel=4)


def _obstacle(module: TorchModule) -> str | None:
    weight = module.weight
    if module._parameters.get("weight") is not weight:
        return "its weight is computed, as it is after pruning or a parametrization"
    if any(each is weight for key, each in module._parameters.items() if key != "weight"):
        return "its weight is also a parameter under another name"
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return "it has hooks on its weight, and a table has no gradient to give them"
    if name := offloaded.clash(module):
        return f"it has a `{name}` of its own, which is a name that ssdtable's modules need"
    if str(weight.dtype).removeprefix("torch.") not in DTYPES:
        return f"its weight is of {weight.dtype}"
    return None


def _identity(weight: torch.Tensor) -> object:
    """Moving a model that is being built gives each module a tensor of its own for one table."""
    return weight.part if isinstance(weight, Window) else weight


def _tied(model: nn.Module, twins: dict[nn.Module, object]) -> set[tuple[nn.Module, nn.Parameter]]:
    """Returns the layers' parameters that share memory with a parameter of another layer.

    Two layers with the same key in `twins` do not count, since they will share a table.
    """
    spans: dict[object, list[tuple[int, int, nn.Module, nn.Parameter]]] = {}
    for layer in model.modules():
        for each in layer.parameters(recurse=False):
            unreal = each.is_meta or nn.parameter.is_lazy(each) or isinstance(each, Window)
            if unreal or each.layout != torch.strided:
                spans.setdefault(_identity(each), []).append((0, 1, layer, each))
            else:
                start = int(each.storage_offset()) * each.element_size()
                memory = each.device, each.untyped_storage().data_ptr()
                spans.setdefault(memory, []).append((start, start + each.nbytes, layer, each))
    tied = set()
    for sharing in spans.values():
        unended: list[tuple[int, int, nn.Module, nn.Parameter]] = []
        for span in sorted(sharing, key=lambda span: span[0]):
            unended = [other for other in unended if other[1] > span[0]]
            own = twins.get(span[2], span[2])
            others = [other[2:] for other in unended if twins.get(other[2], other[2]) is not own]
            if others and span[1] > span[0]:
                tied |= {span[2:], *others}
            unended.append(span)
    return tied
