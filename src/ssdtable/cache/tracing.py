"""Names for the stages of a batch, in `torch.profiler` traces."""

from contextlib import AbstractContextManager, nullcontext

import torch

_UNTRACED = nullcontext()


def traced(stage: str) -> AbstractContextManager[object]:
    """`record_function` alone would cost a small lookup a third of its time."""
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"ssdtable::{stage}")
    return _UNTRACED
