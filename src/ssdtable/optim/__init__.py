"""Optimizers for tables. Their state is stored with each row, and only a step's rows change."""

from ssdtable.optim.base import Optimizer
from ssdtable.optim.combined import combine
from ssdtable.optim.rules import SGD, Adagrad, Adam, PartialRowwiseAdam, RowwiseAdagrad

__all__ = ["SGD", "Adagrad", "Adam", "Optimizer", "PartialRowwiseAdam", "RowwiseAdagrad", "combine"]
