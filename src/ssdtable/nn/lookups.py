"""torch's `embedding` and `embedding_bag` on one table, for its modules and for its weight."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ssdtable import _core
from ssdtable._arguments import INT64_MAX, INT64_MIN, integer, one_of, real
from ssdtable.cache.device.devices import CPU
from ssdtable.errors import InvalidValueError, UnsupportedError
from ssdtable.runtime.batch import Batch, integers, is_jagged, on_cpu, vector, weights_for
from ssdtable.runtime.groups import Groups
from ssdtable.store.store import Store

_UNPOOLED = "none"


class Rules(Protocol):
    """The arguments that both of torch's functions take. A module has them as attributes."""

    @property
    def padding_idx(self) -> int | None: ...
    @property
    def max_norm(self) -> float | None: ...
    @property
    def norm_type(self) -> float: ...
    @property
    def scale_grad_by_freq(self) -> bool: ...


class GivenRules(NamedTuple):
    padding_idx: int | None = None
    max_norm: float | None = None
    norm_type: float = 2.0
    scale_grad_by_freq: bool = False


def checked_rules(given: Rules, rows: int | None) -> GivenRules:
    """Returns the rules with a `padding_idx` that is an id."""
    if given.max_norm is not None:
        real("max_norm", given.max_norm, 0)
        if given.norm_type != math.inf:
            real("norm_type", given.norm_type)
    if (padding := given.padding_idx) is not None:
        if rows is None:
            padding = integer("padding_idx", padding, INT64_MIN, INT64_MAX)
        else:
            padding = integer("padding_idx", padding, -rows, rows - 1) % rows
    return GivenRules(padding, given.max_norm, given.norm_type, given.scale_grad_by_freq)


def checked_mode(mode: str, scale_grad_by_freq: bool) -> str:
    if one_of("mode", mode, ("sum", "mean", "max")) == "max" and scale_grad_by_freq:
        raise InvalidValueError('scale_grad_by_freq needs mode="sum" or "mean", as in torch')
    return mode


class Lookups(NamedTuple):
    """Its results are float32."""

    look_up: Callable[[Batch], Tensor]
    groups: Groups
    store: Store
    rules: Rules

    def rows(self, input: Tensor) -> Tensor:
        if is_jagged(input):
            jagged: Any = input
            return torch.nested.nested_tensor_from_jagged(
                self.rows(input.values()),
                jagged.offsets(),
                min_seqlen=jagged._maybe_min_seqlen,
                max_seqlen=jagged._maybe_max_seqlen,
            )
        ids = self._ids(input, _UNPOOLED)
        self._limit_norms(ids)
        if self._needs_torch(_UNPOOLED):
            places, weight, options = self._as_dense(ids)
            return torch.nn.functional.embedding(places, weight, **options)
        rows = self._rows(ids.reshape(-1))
        return rows.view(*ids.shape, rows.shape[1])

    def bags(
        self, input: Tensor, offsets: Tensor | None, factors: Tensor | None, mode: str, closed: bool
    ) -> Tensor:
        """`factors` are torch's `per_sample_weights`, and `closed` its `include_last_offset`."""
        if factors is not None and mode != "sum":
            raise UnsupportedError(f'per_sample_weights needs mode="sum", not {mode!r}')
        if is_jagged(input):
            input, offsets, closed = input.values(), input.offsets(), True  # type: ignore[attr-defined]
            if factors is not None and is_jagged(factors):
                factors = factors.values()
        ids, rules = self._ids(input, mode), self.rules
        weights, pooling = weights_for(ids, factors), _pooling(mode)
        if ids.dim() == 1 and offsets is not None:
            batch = Batch(ids, vector("offsets", offsets), closed, weights, pooling)
        elif ids.dim() == 2 and offsets is None:
            length = ids.shape[1] or torch.zeros(len(ids), dtype=torch.int64, device="cpu")
            batch = Batch(ids.reshape(-1), length, False, weights, pooling)
        else:
            raise InvalidValueError(
                f"input has shape {tuple(ids.shape)}, {'without' if offsets is None else 'with'} "
                "offsets; give 1-D input with offsets, or 2-D input without"
            )
        if not self._is_plain(mode):
            starts = torch.from_numpy(batch.arrays()[1])
            _core.check_offsets(starts.numpy(), len(batch.ids), batch.closed)
            self._limit_norms(batch.ids)
            if self._needs_torch(mode):
                return self._pool_in_torch(batch, starts, mode)
            if rules.padding_idx is not None:
                batch = self._without(rules.padding_idx, batch, starts)
        return self.look_up(batch)

    def upcoming_rows(self, input: Tensor, mode: str = _UNPOOLED) -> Batch:
        """Returns the batch that names the rows of a later call."""
        ids = self._ids(input.values() if is_jagged(input) else input, mode)
        padding = self.rules.padding_idx
        return Batch.of_one_bag(ids if padding is None else ids[ids != padding], _pooling(mode))

    def upcoming_bags(self, input: Tensor, offsets: Any, mode: str, closed: bool) -> Batch:
        batch, place = self.upcoming_rows(input, mode), self.groups.place
        # A GPU must check offsets that are there, and does so in advance if it is given them.
        if batch.ids.is_cpu or not place.side or place.device == CPU:
            return batch
        if not _may_be_offsets_on_a_gpu(offsets):
            return batch
        return batch._replace(offsets=offsets, closed=closed)

    def _needs_torch(self, mode: str) -> bool:
        """Whether the kernels lack something that the lookup needs."""
        rules = self.rules
        if mode == "max" or rules.scale_grad_by_freq:
            return True
        return rules.max_norm is not None and self.store.read_only

    def _is_plain(self, mode: str) -> bool:
        rules = self.rules
        return rules.padding_idx is None and rules.max_norm is None and not self._needs_torch(mode)

    def _ids(self, input: Tensor, mode: str) -> Tensor:
        """Returns checked ids. The rules that depend on their values need them on the CPU."""
        ids = integers("input", input)
        return ids if ids.is_cpu or self._is_plain(mode) else on_cpu(ids)

    def _rows(self, ids: Tensor) -> Tensor:
        """`[n, dim]`. The padding row is read outside the graph, so no step or decay touches it."""
        if (padding_id := self.rules.padding_idx) is None:
            return self.look_up(Batch.of_one_bag(ids, _UNPOOLED))
        kept = (ids != padding_id).nonzero().view(-1)
        rows = self.look_up(Batch.of_one_bag(ids[kept], _UNPOOLED))
        if len(kept) == len(ids):
            return rows
        with torch.no_grad():
            padding = self.look_up(Batch.of_one_bag(ids.new_tensor([padding_id]), _UNPOOLED))
        return padding.expand(len(ids), -1).index_copy(0, self.groups.bring(kept), rows)

    def _limit_norms(self, ids: Tensor) -> None:
        """As in torch, `max_norm` changes the rows themselves, in evaluation too."""
        limit, norm_type = self.rules.max_norm, self.rules.norm_type
        if limit is not None and not self.store.read_only:
            self.groups.check()
            name, distinct = self.groups.names[0], torch.unique(ids)
            rows = torch.from_numpy(self.store.read(name, distinct))
            over = torch.linalg.vector_norm(rows, norm_type, 1) > limit
            if over.any():
                self.store.write(name, distinct[over], rows[over].renorm(norm_type, 0, limit))

    def _as_dense(self, ids: Tensor) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """Returns ids into a weight of the distinct rows, that weight, and torch's keywords."""
        rules = self.rules
        distinct, places, counts = torch.unique(ids, return_inverse=True, return_counts=True)
        weight = self._rows(distinct)
        if rules.scale_grad_by_freq and weight.requires_grad:
            # torch's own EmbeddingBag divides by other rows' counts on the CPU.
            divisors = self.groups.bring(counts)[:, None]
            weight.register_hook(lambda gradient: gradient / divisors)  # type: ignore[no-untyped-call]
        padding = [] if rules.padding_idx is None else (distinct == rules.padding_idx).nonzero()
        options = {
            "padding_idx": int(padding[0]) if len(padding) else None,
            "max_norm": rules.max_norm if self.store.read_only else None,
            "norm_type": rules.norm_type,
        }
        return self.groups.bring(places), weight, options

    def _pool_in_torch(self, batch: Batch, offsets: Tensor, mode: str) -> Tensor:
        if len(batch.ids) == 0:  # torch cannot take a weight with no rows
            return self.look_up(batch)
        places, weight, options = self._as_dense(batch.ids)
        starts = offsets[:-1] if batch.closed else offsets
        return torch.nn.functional.embedding_bag(
            places,
            weight,
            self.groups.bring(starts),
            mode=mode,
            per_sample_weights=None if batch.weights is None else self.groups.bring(batch.weights),
            **options,
        )

    def _without(self, padding_id: int, batch: Batch, offsets: Tensor) -> Batch:
        kept, weights, bring = batch.ids != padding_id, batch.weights, self.groups.bring
        kept_before = torch.nn.functional.pad(kept.cumsum(0), (1, 0))
        if weights is not None:
            weights = bring(weights).index_select(0, bring(kept.nonzero().view(-1)))
        return batch._replace(ids=batch.ids[kept], offsets=kept_before[offsets], weights=weights)


def _pooling(mode: str) -> str:
    """The kernels take no maximum, and pool such bags only if they are all empty."""
    return "sum" if mode == "max" else mode


def _may_be_offsets_on_a_gpu(value: object) -> bool:
    """What follows the ids in a loader's batch may be anything."""
    if not isinstance(value, Tensor) or value.is_cpu or value.is_nested:
        return False
    return value.dtype in (torch.int64, torch.int32) and value.dim() == 1 and len(value) > 1
