"""Views that torch makes of a copy of some rows, such as `weight[:4].view(-1)`.

In torch they would be views of the weight itself. A change to one cannot reach the table, so it is
an error.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ssdtable._eager import eager
from ssdtable.errors import NoWeightError


class Alias(Tensor):
    @classmethod
    @eager
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if function in (Tensor.__deepcopy__, Tensor.__reduce_ex__):
                return function(args[0].detach(), *args[1:])
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Alias)]
            versions = [each._version for each in given]
            result = function(*args, **(kwargs or {}))
            if versions != [each._version for each in given]:
                raise NoWeightError(
                    f"{function.__name__} changed a copy of some rows, and not their table, which "
                    "is on SSD; assign to weight[rows], or clone() the view to change it alone"
                )
            return marked(result, given)


def marked(result: Any, copies: Sequence[Tensor]) -> Any:
    """Makes an `Alias` of each tensor in the result that is a view of one of the copies.

    torch itself refuses to change a view of a weight while that view requires a gradient.
    """
    for each in tree_leaves(result):
        plain = type(each) is Tensor and not each.requires_grad
        if plain and any(torch._C._is_alias_of(each, copy) for copy in copies):  # type: ignore[attr-defined]
            each.__class__ = Alias
    return result
