"""Keeps frozen tables in TorchRec's own kernels from training. Those ignore `requires_grad`."""

from typing import Any

from torch.nn.parallel import DistributedDataParallel


def set_apart(info: Any) -> None:
    """Has TorchRec look a frozen table up in a kernel that has no trainable one."""
    info.fused_params = {**(info.fused_params or {}), "_batch_key": "frozen"}


def hold_still(lookup: Any, frozen: set[str]) -> None:
    """Freezes those of a lookup's stock kernels that have the named tables."""
    lookup = lookup.module if isinstance(lookup, DistributedDataParallel) else lookup
    for kernel in lookup._emb_modules:  # noqa: SLF001
        if (module := kernel.emb_module) is None or kernel.config.table_names()[0] not in frozen:
            continue
        if hasattr(module, "set_learning_rate"):
            # Gradients must still reach per-sample weights, and schedulers set the rate each step.
            module.set_learning_rate(0.0)
            module.set_learning_rate = _ignore
        else:
            module.weights.requires_grad_(False)


def _ignore(lr: float) -> None:
    pass
