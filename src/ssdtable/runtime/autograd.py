"""A lookup's place in the autograd graph.

The tables and the per-sample weights have a node each, so asking for the weights' gradient alone
leaves the tables be. A node drops its plan once it has run, so a kept `loss` keeps no plan; under
`retain_graph`, or if the module has moved, it plans again from the saved batch.
"""

from typing import Any

import torch
from torch import Tensor

from ssdtable.errors import UnsupportedError
from ssdtable.runtime.batch import Batch
from ssdtable.runtime.groups import Groups, Plan
from ssdtable.runtime.trainer import Trainer


def look_up(groups: Groups, trainer: Trainer | None, batch: Batch) -> Tensor:
    plan = groups.plan(batch)
    if trainer:
        trainer.note_lookup()
    if not torch.is_grad_enabled():
        return groups.pool(plan)
    out: Tensor
    if trainer and any(trainable := trainer.trainable()):
        out = _Tables.apply(groups, plan, batch, trainer, trainable, *trainer.anchors)  # type: ignore[no-untyped-call]
    else:
        out = groups.pool(plan)
    if batch.weights is not None and batch.weights.requires_grad:
        out = _Weights.apply(groups, plan, batch, out, batch.weights)  # type: ignore[no-untyped-call]
    return out


def _save(context: Any, groups: Groups, plan: Plan, batch: Batch) -> None:
    if plan.weights is not None:
        plan = plan._replace(weights=plan.weights.clone())
    context.groups, context.plan = groups, plan
    context.closed, context.pooling = batch.closed, batch.pooling
    offsets = batch.offsets if isinstance(batch.offsets, Tensor) else None
    context.length = batch.offsets if offsets is None else None
    given = (t.clone() if t is not None and t.is_inference() else t for t in (batch.ids, offsets))
    context.save_for_backward(*given, batch.weights)


def _resume(context: Any, gradient: Tensor) -> tuple[Plan, Tensor]:
    if gradient.requires_grad and torch.is_grad_enabled():
        raise UnsupportedError(
            "a table's gradient cannot be differentiated; drop create_graph=True"
        )
    plan, context.plan = context.plan, None
    if plan is None or plan.side is not context.groups.place.side:
        ids, offsets, weights = context.saved_tensors
        batch = Batch(ids, context.length or offsets, context.closed, weights, context.pooling)
        plan = context.groups.plan(batch)
    return plan, gradient.detach()


class _Tables(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        groups: Groups,
        plan: Plan,
        batch: Batch,
        trainer: Trainer,
        trainable: list[bool],
        *anchors: Tensor,
    ) -> Tensor:
        _save(context, groups, plan, batch)
        context.trainer = trainer
        trainer.expect(context)
        context.trainable = trainable
        return groups.pool(plan)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        # The trainer sets the anchors' gradients itself: norms do not add up as gradients do.
        context.trainer.backward(context, *_resume(context, gradient), context.trainable)
        return (None,) * len(context.needs_input_grad)


class _Weights(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any,
        groups: Groups,
        plan: Plan,
        batch: Batch,
        out: Tensor,
        weights: Tensor,
    ) -> Tensor:
        _save(context, groups, plan, batch)
        context.mark_dirty(out)  # otherwise the result is a view that cannot be changed in place
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        plan, detached = _resume(context, gradient)
        of_weights = context.groups.weight_gradients(plan, detached.contiguous())
        return None, None, None, gradient, of_weights
