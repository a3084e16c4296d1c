"""The five optimizers. See `Optimizer` for the arguments that they share.

The module's name must start with an underscore. class-resolver, which PyKEEN imports, registers
by name every subclass of torch's Optimizer in any other module, and refuses a second "SGD".
"""

import math

from ssdtable import _core
from ssdtable._arguments import real
from ssdtable.errors import InvalidTypeError
from ssdtable.optim.base import Optimizer, ParamGroup
from ssdtable.store.fields import Field, Layout


class SGD(Optimizer):
    """Matches `torch.optim.SGD` without momentum. It keeps no state."""

    _rule = _core.Optimizer.sgd

    def __init__(
        self,
        lr: float = 1e-3,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(lr, weight_decay, decoupled_weight_decay, max_gradient)

    def _coefficients(self, group: ParamGroup, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr}


class _Adagrad(Optimizer):
    _default_eps: float

    def __init__(
        self,
        lr: float = 1e-2,
        *,
        lr_decay: float = 0.0,
        initial_accumulator_value: float = 0.0,
        eps: float | None = None,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_gradient: float | None = None,
    ) -> None:
        super().__init__(
            lr,
            weight_decay,
            decoupled_weight_decay,
            max_gradient,
            initial_accumulator_value=real(
                "initial_accumulator_value", initial_accumulator_value, 0
            ),
            lr_decay=real("lr_decay", lr_decay, 0),
            eps=self._default_eps if eps is None else real("eps", eps, 0),
        )

    def _coefficients(self, group: ParamGroup, lr: float, step: int) -> dict[str, float]:
        return {"rate": lr / (1 + (step - 1) * group["lr_decay"]), "eps": group["eps"]}


class Adagrad(_Adagrad):
    """Matches `torch.optim.Adagrad`. A row has `dim` floats of state. `eps` defaults to 1e-10."""

    _rule = _core.Optimizer.adagrad
    _default_eps = 1e-10

    def _fields(self, dim: int) -> Layout:
        return (Field("sum", dim, self.defaults["initial_accumulator_value"]),)


class RowwiseAdagrad(_Adagrad):
    """Matches FBGEMM's row-wise Adagrad. A row has one float of state. `eps` defaults to 1e-8.

    For a gradient `g`, it does `sum += mean(g * g)`, then `row -= lr * g / (sqrt(sum) + eps)`.
    """

    _rule = _core.Optimizer.rowwise_adagrad
    _default_eps = 1e-8

    def _fields(self, dim: int) -> Layout:
        return (Field("row_sum", 1, self.defaults["initial_accumulator_value"]),)


class _Adam(Optimizer):
    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        *,
        weight_decay: float = 0.0,
        decoupled_weight_decay: bool = False,
        max_gradient: float | None = None,
    ) -> None:
        if not isinstance(betas, tuple | list) or len(betas) != 2:
            raise InvalidTypeError(f"betas must be two numbers, not {betas!r}")
        super().__init__(
            lr,
            weight_decay,
            decoupled_weight_decay,
            max_gradient,
            betas=tuple(real(f"betas[{i}]", beta, 0, below=1) for i, beta in enumerate(betas)),
            eps=real("eps", eps, 0),
        )

    def _coefficients(self, group: ParamGroup, lr: float, step: int) -> dict[str, float]:
        beta1, beta2 = group["betas"]
        correction = math.sqrt(1 - beta2**step)
        return {
            "rate": lr * correction / (1 - beta1**step),
            "eps": self._eps(group["eps"], correction),
            "mean_gain": 1 - beta1,
            "square_gain": 1 - beta2,
        }

    def _eps(self, eps: float, correction: float) -> float:
        return eps


class Adam(_Adam):
    """Matches `torch.optim.SparseAdam`. A row has `2 * dim` floats of state.

    A row's moments decay only in the steps that update that row.
    """

    _rule = _core.Optimizer.adam

    def _fields(self, dim: int) -> Layout:
        return Field("exp_avg", dim), Field("exp_avg_sq", dim)


class PartialRowwiseAdam(_Adam):
    """Works like `Adam`, but keeps one second moment for a whole row, so `dim + 1` floats of state.

    For a gradient `g`, that moment follows `mean(g * g)`. As in FBGEMM, `eps` is added to its root
    after its bias is corrected.
    """

    _rule = _core.Optimizer.partial_rowwise_adam

    def _fields(self, dim: int) -> Layout:
        return Field("exp_avg", dim), Field("row_exp_avg_sq", 1)

    def _eps(self, eps: float, correction: float) -> float:
        return eps * correction
