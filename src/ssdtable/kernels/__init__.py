"""Pooling and update kernels: one interface, several backends."""

from ssdtable import _core
from ssdtable._arguments import one_of
from ssdtable.kernels.cpu import CpuKernels
from ssdtable.kernels.protocol import Kernels
from ssdtable.kernels.reference import ReferenceKernels


def available() -> list[str]:
    """The backends that run on this machine, the fastest first."""
    return [*_core.instruction_sets(), ReferenceKernels.name]


def choose(name: str | None) -> Kernels:
    """The backend for a user's `kernels=`."""
    name = available()[0] if name is None else one_of("kernels", name, available())
    return ReferenceKernels() if name == ReferenceKernels.name else CpuKernels(name)
