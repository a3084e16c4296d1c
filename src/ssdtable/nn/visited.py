"""How a table's module answers those of torch's tools that go through a model's modules."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Parameter

from ssdtable.errors import SsdtableWarning, UnsupportedError
from ssdtable.nn import callers, replicas, state
from ssdtable.runtime import transforms
from ssdtable.runtime.collectives import in_a_group


class VisitedModule(torch.nn.Module):
    """The base of `TableModule`."""

    _replica: replicas.Replica | None = None
    _placeholder: tuple[Parameter] | None = None  # in a tuple, so that torch does not register it

    def _anchors(self) -> list[Parameter]:
        raise NotImplementedError

    def _blank_reference(self) -> Tensor:
        """Returns a tensor like the one that the module puts in a state_dict."""
        raise NotImplementedError

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        named = super().named_parameters(prefix, recurse, remove_duplicate)
        if recurse:
            return named
        # DistributedDataParallel and FSDP find what to take over by asking each module alone, and
        # have no other way for a submodule to keep a parameter out. The distributed checkpoint
        # asks in the same way, and must find anchors in an optimizer but none in a state_dict.
        hides = callers.frame_of(callers.RENAMING_KEYS) or (
            in_a_group() and not callers.frame_of(callers.MAPPING_PARAMETERS)
        )
        hidden = set(self._anchors() if hides else ())
        shown = [(name, parameter) for name, parameter in named if parameter not in hidden]
        if frame := callers.frame_of(callers.WRAPPING):
            wrapper = frame.f_locals["self"]
            if self._replica:
                self._replica.wrap(wrapper)
            # The wrapper crashes if it finds nothing to average, so it is given something unused.
            if hidden and replicas.lacks_parameters(wrapper):
                unused = Parameter(torch.zeros_like(self._anchors()[0]))
                self._placeholder = self._placeholder or (unused,)
                shown.append(("placeholder", *self._placeholder))
        return iter(shown)

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        yield from super().named_buffers(prefix, recurse, remove_duplicate)
        # Under a wrapper, the distributed checkpoint renames only the keys that it finds this way.
        if not recurse and callers.frame_of(callers.RENAMING_KEYS):
            yield state.REFERENCE, self._blank_reference()

    def __getattr__(self, name: str) -> Any:
        if name == state.REFERENCE and callers.frame_of(callers.FOLLOWING_A_KEY):
            return None
        if name == "parametrizations" and callers.frame_of(callers.PARAMETRIZING):
            raise UnsupportedError(
                "a parametrization, such as weight_norm or spectral_norm, needs all of a table's "
                "rows at each lookup; apply the function to the module's output instead"
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == state.REFERENCE and isinstance(value, Tensor):
            raise UnsupportedError(
                "functional_call cannot use a table's entry in a state_dict, which only names a "
                "snapshot; leave that entry out, or call load_state_dict"
            )
        if name == "qconfig" and value is not None:
            warnings.warn(
                "torch's quantization leaves a table on SSD as it is; publish its store as int8 "
                "or int4 instead",
                SsdtableWarning,
                stacklevel=2,
            )
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        if name == "weight_orig":
            raise UnsupportedError(
                "torch.nn.utils.prune needs a mask as large as the table, in memory; mask the "
                "module's output instead, or write zeros to the rows"
            )
        super().register_parameter(name, param)

    def _check_anchors_are_in_place(self) -> None:
        """The table would otherwise be trained through anchors that the caller has taken out."""
        for index, anchor in enumerate(self._anchors()):
            if self._parameters.get(f"anchor_{index}") is not anchor:
                raise UnsupportedError(
                    f"anchor_{index} of this module has been replaced, as by functional_call or "
                    "prune, which cannot replace the table that it stands for; give them only "
                    "the model's ssdtable.dense_parameters"
                )

    def __prepare_scriptable__(self) -> NoReturn:
        transforms.refuse("torch.jit.script")

    def _replicate_for_data_parallel(self) -> NoReturn:
        raise UnsupportedError(
            "DataParallel cannot copy a table's cache to other GPUs; wrap only the layers after "
            'the table, or use DistributedDataParallel with distributed="replicated"'
        )
