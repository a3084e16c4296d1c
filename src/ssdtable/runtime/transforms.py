"""Refuses torch's ways of running a module on something other than real tensors.

A lookup is I/O and C++ that torch cannot see. A tracer would record its result as a constant, or
as memory that nothing has filled.
"""

# ruff: noqa: SLF001  # torch has no public way to ask most of this

from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.fx import Proxy

from ssdtable.errors import UnsupportedError

_MODES = torch._C._TorchDispatchModeKey


def refuse(name: str) -> NoReturn:
    raise UnsupportedError(
        f"{name} cannot follow a lookup in a table on SSD, which is I/O outside torch; look the "
        "rows up first, and give it only the layers that take them"
    )


def check_untransformed(given: object) -> None:
    """Raises if the lookup that is `given` this argument is being traced or transformed."""
    if isinstance(given, Proxy):
        refuse("torch.fx")
    if torch._C._is_tracing():
        refuse("torch.onnx.export" if torch.onnx.is_in_onnx_export() else "torch.jit.trace")
    if torch._C._are_functorch_transforms_active():
        refuse("a transform of torch.func, such as vmap or grad,")
    if torch._C._len_torch_dispatch_stack():
        if torch.compiler.is_exporting():
            refuse("torch.export")
        if any(torch._C._get_dispatch_mode(key) for key in (_MODES.PROXY, _MODES.FAKE)):
            refuse("make_fx or FakeTensorMode")


def check_no_tangent(weights: Tensor) -> None:
    if forward_ad.unpack_dual(weights).tangent is not None:  # type: ignore[no-untyped-call]
        refuse("forward-mode differentiation")
