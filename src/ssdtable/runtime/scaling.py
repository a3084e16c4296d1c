"""Finds out whether a backward pass began at a loss that a `GradScaler` has scaled.

A scaler tells nothing to the graph, and first meets an optimizer after the pass, when a fused
table has changed already. So it is looked for among the process's objects. That takes tens of
milliseconds, and is for a module's first pass alone.
"""

import gc
import sys
import warnings
from collections.abc import Iterator
from traceback import walk_stack

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ssdtable.errors import SsdtableWarning, UnsupportedError

_LAST_OPERATIONS = 3  # a scaled loss may still be divided or summed


def is_scaled() -> bool:
    return any(map(_ends_in_a_product, _losses())) and _has_a_scaler_in_use()


def refuse() -> None:
    raise UnsupportedError(
        "fused=True updates rows during backward(), before a GradScaler can unscale their "
        "gradient or skip the step; drop fused=True, or train in bfloat16 without a scaler"
    )


def warn() -> None:
    warnings.warn(
        "these tables are updated during backward(), as FBGEMM's and TorchRec's fused tables are, "
        "so they take the gradient that the GradScaler has scaled, and skip no step if it "
        "overflows; train in bfloat16 without a scaler, or use an optimizer that is not fused",
        SsdtableWarning,
        stacklevel=1,
    )


def _losses() -> Iterator[Tensor]:
    """Yields what the running backward passes began at. A GPU's nodes run on another thread."""
    for innermost in sys._current_frames().values():  # noqa: SLF001
        for frame, _ in walk_stack(innermost):
            if frame.f_code.co_name == "_engine_run_backward":
                roots = frame.f_locals.get("t_outputs", ())
                yield from (each for each in roots if isinstance(each, Tensor))


def _ends_in_a_product(loss: Tensor) -> bool:
    nodes = [loss.grad_fn] if loss.grad_fn else []
    for _ in range(_LAST_OPERATIONS):
        if any(node.name() == "MulBackward0" for node in nodes):
            return True
        nodes = [before for node in nodes for before, _ in node.next_functions if before]
    return False


def _has_a_scaler_in_use() -> bool:
    kinds = [GradScaler]
    for kind in kinds:
        kinds += kind.__subclasses__()
    # A scaler has no `_scale` until it is enabled and has scaled a loss.
    scalers = (each for each in gc.get_referrers(*kinds) if type(each) in kinds)
    return any(vars(each).get("_scale") is not None and each.get_scale() != 1 for each in scalers)
