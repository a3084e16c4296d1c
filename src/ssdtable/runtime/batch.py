"""A call's ids, offsets and weights, checked and in one form. A planner checks their values."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ssdtable.cache.device.capture import check_not_capturing
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.runtime.transforms import check_no_tangent, check_untransformed
from ssdtable.store.arrays import Ids, as_array

_SMALLER_INTEGERS = (torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32)


class Batch(NamedTuple):
    """Its tensors are one-dimensional. Each may be on any device, as `integers` returns it."""

    ids: Tensor
    offsets: Tensor | int  # where each bag starts, or the length of every bag, which is not zero
    closed: bool  # whether `offsets` also has the end of the last bag
    weights: Tensor | None = None  # float32, one for each id
    pooling: str | None = None  # "sum", "mean" or "none", in place of the module's own

    @classmethod
    def of_one_bag(cls, ids: Tensor, pooling: str | None = None) -> "Batch":
        start = torch.zeros(1, dtype=torch.int64, device="cpu")
        return cls(ids.reshape(-1), start, False, None, pooling)

    def arrays(self) -> tuple[Ids, Ids]:
        """Returns the ids and the offsets on the host, which waits for any that are on a GPU."""
        ids, offsets = on_cpu(self.ids).numpy(), self.offsets
        if isinstance(offsets, int):
            return ids, np.arange(0, len(ids), offsets)
        return ids, on_cpu(offsets).numpy()


def is_jagged(value: object) -> bool:
    """Whether it is a nested tensor with a run of `values()` for each of its `offsets()`."""
    return isinstance(value, Tensor) and value.layout is torch.jagged and value.is_contiguous()


def _tensor(name: str, value: Any) -> Tensor:
    check_untransformed(value)
    if not isinstance(value, Tensor):
        array = as_array(name, value)
        if array.dtype.kind not in "biuf":
            raise InvalidTypeError(f"{name} must be a tensor, not {type(value).__name__}")
        native = array.dtype.newbyteorder("=") if array.size else np.int64
        return torch.from_numpy(array.astype(native))
    if value.layout is not torch.strided or value.is_nested or value.is_meta:
        raise InvalidTypeError(
            f"{name} must be an ordinary tensor: not sparse, meta, or nested unless jagged"
        )
    return value


def integers(name: str, value: Any) -> Tensor:
    """Returns a tensor of the same shape, which is contiguous int64 if it is on the CPU.

    One that is on a GPU is returned as it is, since a prefetch of it is recognised by its memory.
    """
    tensor = _tensor(name, value)
    if tensor.dtype is torch.uint64:  # it keeps its bits, as it does in a file that is loaded
        tensor = tensor.view(torch.int64)
    if tensor.dtype is not torch.int64:
        if tensor.dtype not in _SMALLER_INTEGERS:
            raise InvalidTypeError(f"{name} must be int64 or int32, not {tensor.dtype}")
        return tensor.long().contiguous() if tensor.is_cpu else tensor
    return tensor.contiguous() if tensor.is_cpu else tensor


def signed(ids: Any) -> Any:
    """Returns ids for a call of the store, with the bits of any uint64 kept as `integers` does."""
    array = as_array("ids", ids)
    return array.astype(np.int64) if array.dtype.kind == "u" else array


def on_cpu(tensor: Tensor) -> Tensor:
    """Takes what `integers` returned, and returns it as contiguous int64 on the CPU."""
    if tensor.is_cpu:
        return tensor
    check_not_capturing(tensor.device)
    return tensor.cpu().long().contiguous()


def vector(name: str, value: Any) -> Tensor:
    tensor = integers(name, value)
    if tensor.dim() != 1:
        raise InvalidValueError(f"{name} has shape {tuple(tensor.shape)}; it must be 1-D")
    return tensor


def weights_for(ids: Tensor, value: Any) -> Tensor | None:
    if value is None:
        return None
    weights = _tensor("per_sample_weights", value)
    if weights.shape != ids.shape:
        raise InvalidValueError(
            f"per_sample_weights has shape {tuple(weights.shape)}; "
            f"it must have that of the ids, {tuple(ids.shape)}"
        )
    if not weights.is_floating_point() and weights.numel():
        raise InvalidTypeError(f"per_sample_weights must be floating-point, not {weights.dtype}")
    check_no_tangent(weights)
    return weights.float().contiguous().view(-1)
