"""A group's gradient between `backward()` and `step()`.

The rows' gradients are kept here, out of torch's sight. Each table's anchor, a one-element
Parameter, has their 2-norm as its `.grad`. Clipping and unscaling multiply that by a factor, which
is applied to the rows in turn; setting it to None or zero discards them. See `anchors` for what
else may be done to it.

Factors stay on the device, so that nothing waits for a GPU. The exception is a backward pass onto
a `.grad` that was stepped with or changed in place: only its value says whether it was zeroed.

torch orders no streams for a `.grad` that is set by hand, so each use here follows the last one.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from math import inf, isfinite
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from ssdtable.cache.device.devices import CPU
from ssdtable.cache.device.following import StreamFollower
from ssdtable.cache.device.link import on_the_host
from ssdtable.cache.directory import on_host
from ssdtable.kernels.protocol import Sums, Terms
from ssdtable.runtime.anchors import as_norm, get_grad, set_grad, unwatched
from ssdtable.runtime.batch import Batch
from ssdtable.runtime.placement import Placement
from ssdtable.runtime.planning import planner_for
from ssdtable.runtime.planning.layout import Layout
from ssdtable.store.arrays import Ids

# Times this, finite numbers are as good as zero. A factor of zero itself would skip the table.
_ALMOST_ZERO = float(np.finfo(np.float32).smallest_subnormal)


class Pending(NamedTuple):
    sums: Sums
    factors: Tensor  # `[tables]`
    stepping: list[bool]  # by table


class Portion(NamedTuple):
    """One rank's gradient for a group."""

    ids: Ids
    starts: Ids  # where each table's ids begin, and where the last's end
    values: Tensor  # `[rows, dim]`, with any number of spare rows at the end
    present: list[bool]  # by table


class _Part(NamedTuple):
    sums: Sums
    kept: Sequence[bool]  # by table
    factors: Tensor | None = None


class _TableRows(NamedTuple):
    """Implements `anchors.Rows`. It must not keep a module's memory alive."""

    owner: "weakref.ref[Gradients]"
    table: int
    generation: int

    def _current(self) -> "Gradients | None":
        owner = self.owner()
        return owner if owner and owner.generation == self.generation else None

    def follow_stream(self) -> None:
        if owner := self._current():
            owner.follow_stream()

    def read(self) -> Tensor | None:
        return owner.elements(self.table) if (owner := self._current()) else None

    def change(self, function: Callable[[Tensor], object]) -> bool:
        if owner := self._current():
            owner.change(self.table, function)
        return owner is not None


class Gradients:
    def __init__(self, anchors: Sequence[Parameter], dim: int, place: Placement) -> None:
        self._anchors = anchors
        self._dim = dim
        self._place = place
        self._sums: Sums | None = None
        self._norms = torch.zeros(len(anchors), device=CPU)  # as they were handed to torch
        self._shown = self._norms  # as torch has left them; the anchors' gradients are parts of it
        self._handed: Sequence[Tensor | None] = [None] * len(anchors)  # those parts
        self.generation = 0  # moves on whenever the anchors are given new gradients
        self._stepped = self._unsent = False
        self._follower = StreamFollower(place.device)

    def move(self, anchors: Sequence[Parameter], place: Placement) -> None:
        self.follow_stream()
        self._anchors, self._place, self._follower = anchors, place, StreamFollower(place.device)
        if self._sums:
            rows, values = self._sums.plan.rows, self._sums.values.to(place.device)
            self._sums = summed(place, [on_host(rows)[0].ids], rows.starts, values)[0]
            self._norms = self._norms.to(place.device)
            with unwatched():
                both = zip(anchors, self._handed, strict=True)
                grads = [None if handed is None else anchor.grad for anchor, handed in both]
                self._hand(self._in_one(grads), [grad is not None for grad in grads])

    def follow_stream(self) -> None:
        """Orders what the current stream does next after all earlier use of the gradient."""
        self._follower.follow(self._tensors())

    def _tensors(self) -> Iterator[Tensor]:
        if self._sums:
            yield from (self._sums.values, self._norms, self._shown)
            # In a move, torch has already taken the anchors' gradients to the new device.
            yield from (
                g for g in self._grads() if g is not None and g.device == self._norms.device
            )

    def _grads(self) -> list[Tensor | None]:
        """Returns each anchor's gradient if it stands for rows here, and otherwise None."""
        with unwatched():
            return [
                grad if (grad := get_grad(anchor)) is handed or _stands_in(grad, handed) else None
                for anchor, handed in zip(self._anchors, self._handed, strict=True)
            ]

    def _in_one(self, grads: Sequence[Tensor | None]) -> Tensor:
        with unwatched():
            return torch.cat([self._norms[:1] if g is None else g.detach() for g in grads])

    def _factors(self) -> Tensor:
        """Returns what torch has multiplied each table's gradient by, where it has one."""
        norms, grads = self._norms, self._grads()
        replaced = any(g is not h for g, h in zip(grads, self._handed, strict=True))
        shown = self._in_one(grads) if replaced else self._shown
        if norms.is_cpu and shown.equal(norms):  # the usual case, at a fraction of the cost
            return torch.ones_like(norms)
        factors = shown / norms
        if norms.is_cpu and isfinite(sum(factors.tolist())):
            return factors
        both = torch.stack([shown, norms])
        zeroed, was_zero = both == 0
        # No norm is negative, so -1 can stand for NaN, which is not equal to itself.
        unchanged = torch.eq(*both.nan_to_num_(-1, inf, -inf))
        # Clipping multiplies by zero if a norm is infinite, which spoils only infinite elements.
        factors.masked_fill_(both[1] - both[0] == inf, _ALMOST_ZERO)
        return factors.masked_fill_(zeroed, 0).masked_fill_(was_zero, 1).masked_fill_(unchanged, 1)

    def _rows_of(self, table: int) -> Tensor:
        assert self._sums
        self.follow_stream()
        return self._sums.values[slice(*self._sums.plan.rows.starts[table : table + 2])]

    def elements(self, table: int) -> Tensor:
        """Returns a table's gradient in one dimension, and one zero for the rows that have none."""
        rows = self._rows_of(table) * self._factors()[table]
        return torch.nn.functional.pad(rows.view(-1), (0, 1))

    def change(self, table: int, function: Callable[[Tensor], object]) -> None:
        """Has the function change a table's gradient in place, and brings its norm up to date."""
        function(rows := self._rows_of(table).mul_(self._factors()[table]))
        self._norms[table] = self._shown[table] = torch.linalg.vector_norm(rows.double())

    def _surviving(self) -> list[bool]:
        """Returns which tables' gradients have been neither dropped nor zeroed."""
        grads = self._grads()
        present = [grad is not None for grad in grads]
        with unwatched():
            touched = [grad is not None and grad._version > 0 for grad in grads]
        if not any(present) or not (self._norms.is_cpu or self._stepped or any(touched)):
            return present
        found = zip(present, touched, self._factors().tolist(), self._norms.tolist(), strict=True)
        # Zeroing a norm of zero leaves no trace but the tensor's count of changes.
        return [p and factor != 0 and not (t and norm == 0) for p, t, factor, norm in found]

    def was_discarded(self) -> bool:
        """Whether a finite gradient has been thrown away. GradScaler throws away the others."""
        self.follow_stream()
        had_one = any(handed is not None for handed in self._handed)
        return had_one and not any(self._surviving()) and bool(self._norms.isfinite().all())

    def add(self, terms: Terms, active: Sequence[bool]) -> None:
        """Adds the gradients of a batch's rows."""
        self.follow_stream()
        present = [grad is not None for grad in self._grads()]
        surviving = self._surviving() if any(present) else present
        if not any(surviving):
            self._sums = None  # before the new buffer is allocated
            self.generation += 1
        sums, norms = self._place.kernels.sum_gradients(terms, self._dim)
        if self._sums:
            parts = _Part(self._sums, surviving, self._factors()), _Part(sums, active)
            sums, norms = self._merge(parts)
        self._sums, self._norms, self._stepped, self._unsent = sums, norms, False, True
        self._hand(norms.clone(), [a or p for a, p in zip(active, present, strict=True)])

    def _hand(self, shown: Tensor, tables: Sequence[bool]) -> None:
        """Makes the elements of `shown` the gradients of these tables' anchors."""
        self.generation += 1
        self._shown, owner = shown, weakref.ref(self)
        # Unlike views, these each count their own changes.
        self._handed = [
            as_norm(part, _TableRows(owner, table, self.generation)) if tables[table] else None
            for table, part in enumerate(torch.unsafe_split(shown, 1))
        ]
        with unwatched():
            for anchor, grad in zip(self._anchors, self._handed, strict=True):
                if grad is not None:
                    set_grad(anchor, grad)

    def is_unsent(self) -> bool:
        """Whether a backward pass has added to the gradient since the last `replace`."""
        return self._unsent and self.is_pending()

    def factors(self) -> list[float | None]:
        """Returns what each table's gradient has been scaled by, or None if there is none."""
        if not self.is_pending():
            return [None] * len(self._anchors)
        self.follow_stream()
        both = zip(self._grads(), self._factors().tolist(), strict=True)
        return [None if grad is None else factor for grad, factor in both]

    def portion(self) -> Portion:
        """Returns the gradient as torch has left it. It waits for a GPU."""
        self.follow_stream()
        present, kept = [grad is not None for grad in self._grads()], self._surviving()
        starts = np.zeros(len(present) + 1, np.int64)
        if self._sums is None or not any(kept):
            nothing = torch.empty(0, self._dim, dtype=torch.float32, device=self._place.device)
            return Portion(starts[:0], starts, nothing, present)
        rows, factors = self._sums.plan.rows, self._factors()
        sizes, tables = np.diff(rows.starts), np.flatnonzero(kept)
        ids = on_host(rows)[0].ids[np.repeat(kept, sizes)]
        starts[1:] = np.cumsum(sizes * kept)
        values = torch.cat([self._rows_of(table) * factors[table] for table in tables.tolist()])
        return Portion(ids, starts, values, present)

    def replace(self, portions: Sequence[Portion]) -> None:
        """Makes the gradient the sum of these, which are added in their order."""
        self.follow_stream()
        tables = range(len(self._anchors))
        spans = [(each, slice(*each.starts[t : t + 2])) for t in tables for each in portions]
        ids = np.concatenate([each.ids[span] for each, span in spans])
        starts = np.sum([each.starts for each in portions], 0)
        with self._place.allocating():
            values = torch.cat([each.values[span] for each, span in spans])
            self._sums, self._norms = summed(self._place, [ids], starts, values)
        self._stepped = self._unsent = False
        self._hand(self._norms.clone(), [any(each.present[t] for each in portions) for t in tables])

    def is_pending(self) -> bool:
        return self._sums is not None and any(grad is not None for grad in self._grads())

    def pending(self) -> Pending | None:
        """Returns the gradient for a step. As in torch, a step leaves it there."""
        stepping = [grad is not None for grad in self._grads()]
        if self._sums is None or not any(stepping):
            return None
        self.follow_stream()
        sums, factors, kept, self._stepped = self._sums, self._factors(), stepping, True
        if factors.is_cpu:  # where it costs nothing to know, zeroed rows are not even staged
            kept = [s and factor != 0 for s, factor in zip(stepping, factors.tolist(), strict=True)]
        if not all(kept) and np.diff(sums.plan.rows.starts)[np.logical_not(kept)].any():
            sums = self._merge([_Part(sums, kept)])[0]
        return Pending(sums, factors, stepping)

    def _merge(self, parts: Sequence[_Part]) -> tuple[Sums, Tensor]:
        count = len(self._anchors)
        first = parts[0].sums
        ids, values, offsets = [first.plan.rows.ids[:0]], [first.values[:0]], [0]
        for table in range(count):
            offsets.append(offsets[-1])
            for sums, kept, factors in parts:
                if kept[table]:
                    rows = slice(*sums.plan.rows.starts[table : table + 2])
                    ids.append(sums.plan.rows.ids[rows])
                    own = sums.values[rows]
                    values.append(own if factors is None else own * factors[table])
                    offsets[-1] += len(own)
        return summed(self._place, ids, np.array(offsets), torch.cat(values))


def _stands_in(grad: Tensor | None, handed: Tensor | None) -> bool:
    """Whether a `.grad` that was set from outside scales the one that was handed over.

    Zeros are no gradient at all: torch's distributed checkpoint sets those for a mock step.
    """
    return grad is not None and handed is not None and bool(grad.any())


def summed(
    place: Placement, ids: Sequence[Ids | Tensor], starts: Ids, values: Tensor
) -> tuple[Sums, Tensor]:
    """Takes gradients, grouped by table, as the output's of one unpooled batch.

    `ids` are in parts, which are all on the host or all the side stream's.
    """
    count, dim = len(starts) - 1, values.shape[1]
    planner = planner_for([Layout.unpooled(count, dim)], place.side)
    with place.side.working() if place.side else nullcontext():
        draft = planner.draft(Batch(torch.cat(on_the_host(*ids)), torch.from_numpy(starts), True))
    plan = draft.lookups()[0].transpose([True] * count, torch.get_num_threads())
    return place.kernels.sum_gradients(Terms(plan, values, None), dim)
