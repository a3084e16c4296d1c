"""FBGEMM's optimizer and pooling settings, as ssdtable's."""

from collections.abc import Mapping
from enum import Enum
from typing import Any

import torch

from ssdtable import optim
from ssdtable.errors import InvalidTypeError, UnsupportedError

# FBGEMM's name for each field of ours.
STATE_NAMES = {
    "sum": "momentum1",
    "row_sum": "momentum1",
    "exp_avg": "momentum1",
    "exp_avg_sq": "momentum2",
    "row_exp_avg_sq": "momentum2",
}
MODES = {"SUM": "sum", "MEAN": "mean", "NONE": None}
PRECISIONS = {"FP32": "float32", "FP16": "float16", "BF16": "bfloat16"}
DEFAULTS = {"learning_rate": 0.01, "eps": 1e-8}

# Settings that would change results unless they are off, with what they would ask for.
_REFUSED = {
    "max_norm": "a limit on a row's norm after each update",
    "counter_based_regularization": "regularisation by counts",
    "cowclip_regularization": "CowClip",
    "use_rowwise_bias_correction": "a count of steps for each row",
    "embedding_cache_mode": "rows that start as zeros and are only ever written",
    "ps_hosts": "a parameter server",
    "enable_raw_embedding_streaming": "streaming rows to a server",
}


class _Adam(optim.Adam):
    """FBGEMM adds `eps` after the bias is corrected, and torch's SparseAdam before."""

    def _eps(self, eps: float, correction: float) -> float:
        return eps * correction


def choice(name: str, value: object, choices: Mapping[str, Any]) -> Any:
    """Looks one of FBGEMM's enums up by its name."""
    if not isinstance(value, Enum):
        raise InvalidTypeError(f"{name} must be one of FBGEMM's enums, not {value!r}")
    if value.name not in choices:
        raise UnsupportedError(f"{name}={value.name} is not supported; use {', '.join(choices)}")
    return choices[value.name]


def refuse(given: Mapping[str, Any], meanings: Mapping[str, str], where: str = "") -> None:
    """Raises if any of the settings in `meanings` is on."""
    if name := next(filter(given.get, meanings), None):
        raise UnsupportedError(
            f"{name}{where} asks for {meanings[name]}, which is not supported; leave it out"
        )


def output_dtype(given: Mapping[str, Any]) -> torch.dtype | None:
    if (kind := given.get("output_dtype")) is None:
        return None
    dtype: torch.dtype = getattr(torch, choice("output_dtype", kind, PRECISIONS))
    return dtype


def optimizer_for(given: Mapping[str, Any], dtype: str) -> optim.Optimizer:
    """`given` has the arguments of FBGEMM's table-batched classes, or leaves them to default."""
    refuse(given, _REFUSED)
    if dtype != "float32" and not given.get("stochastic_rounding", True):
        raise UnsupportedError(
            "16-bit rows are always rounded stochastically; leave stochastic_rounding on"
        )
    for name, kind in (given.get("optimizer_state_dtypes") or {}).items():
        choice(f"optimizer_state_dtypes[{name!r}]", kind, {"FP32": None})
    rules = {
        "EXACT_SGD": optim.SGD,
        "EXACT_ADAGRAD": optim.Adagrad,
        "EXACT_ROWWISE_ADAGRAD": optim.RowwiseAdagrad,
        "ADAM": _Adam,
        "PARTIAL_ROWWISE_ADAM": optim.PartialRowwiseAdam,
    }
    rule = choice("optimizer", given["optimizer"], rules)
    lr, eps = (given.get(name, DEFAULTS[name]) for name in ("learning_rate", "eps"))
    decay, mode = given.get("weight_decay", 0.0), given.get("weight_decay_mode")
    made: optim.Optimizer
    if rule is optim.RowwiseAdagrad:
        modes = {"NONE": None, "L2": False, "DECOUPLE": True}
        decoupled = None if mode is None else choice("weight_decay_mode", mode, modes)
        decay = 0.0 if decoupled is None else decay
        made = rule(lr, eps=eps, weight_decay=decay, decoupled_weight_decay=bool(decoupled))
    elif rule in (_Adam, optim.PartialRowwiseAdam):
        betas = given.get("beta1", 0.9), given.get("beta2", 0.999)
        made = rule(lr, betas, eps, weight_decay=decay, decoupled_weight_decay=True)
    else:  # FBGEMM gives these no decay
        made = rule(lr) if rule is optim.SGD else rule(lr, eps=eps)
    return made
