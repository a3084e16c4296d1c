"""The list of the optimizers. Pickles of version 0.1.0 look for their classes here."""

from ssdtable.optim._rules import SGD, Adagrad, Adam, PartialRowwiseAdam, RowwiseAdagrad
from ssdtable.optim.base import Optimizer

__all__ = ["RULES", "SGD", "Adagrad", "Adam", "PartialRowwiseAdam", "RowwiseAdagrad"]

RULES: tuple[type[Optimizer], ...] = SGD, Adagrad, RowwiseAdagrad, Adam, PartialRowwiseAdam
