"""TorchRec's "compute kernel": one rank's shards of a group of tables, and their optimizer."""

from __future__ import annotations

import warnings
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NoReturn, cast

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import Tensor
from torchrec.distributed.embedding_kernel import BaseEmbedding
from torchrec.optim.fused import FusedOptimizer, FusedOptimizerModule

from ssdtable._eager import eager
from ssdtable.cache.table_cache import WHOLE_BATCHES
from ssdtable.errors import IdOutOfRangeError, InvalidValueError, SsdtableWarning, UnsupportedError
from ssdtable.fbgemm import settings
from ssdtable.fbgemm.batches import Translator
from ssdtable.nn import EmbeddingTables
from ssdtable.nn.window import Part, Window
from ssdtable.optim import Optimizer
from ssdtable.optim.base import own_fields
from ssdtable.runtime.features import Features
from ssdtable.runtime.fingerprint import Fingerprint
from ssdtable.store import upkeep
from ssdtable.store.fields import Field
from ssdtable.store.inspection import step_of
from ssdtable.torchrec.bounds import check_range
from ssdtable.torchrec.rank import Declared, Rank, Request
from ssdtable.torchrec.records import Placed
from ssdtable.torchrec.tensors import Offsets, TableTensor, VirtualTensor

# torch's optimizers take these, and FBGEMM's have no counterpart.
_REFUSED = ("momentum", "lr_decay", "initial_accumulator_value", "amsgrad", "maximize")


class Kernel(BaseEmbedding, FusedOptimizerModule):  # type: ignore[misc]
    def __init__(
        self,
        config: Any,
        mode: str | None,
        row_wise: bool,
        device: Any,
        rank: Rank,
        declared: Mapping[str, Declared],
    ) -> None:
        super().__init__()
        self._config, self._rank, self._row_wise = config, rank, row_wise
        self._emb_module = None  # managed collision looks here for an FBGEMM module
        self._shards: list[tuple[Declared, Placed]] = []
        features = []
        for index, local in enumerate(config.embedding_tables):
            table, column = declared[local.name], local.local_metadata.shard_offsets[1]
            (shard,) = (each for each in rank.own(table) if each.column == column)
            self._shards.append((table, shard))
            features += [index] * local.num_features()
        tables = [rank.table(*each) for each in self._shards]
        own = {local.name: declared[local.name] for local in config.embedding_tables}
        self._rule, given = optimizer_of(config, declared)
        self._translator = Translator([tables[index] for index in features], given)
        self._shard_of_feature = [self._shards[index] for index in features]
        # An empty shard is stored as a table of one row, whose id must not pass for a valid one.
        is_strict = self._translator.raises_out_of_range
        self._has_spare_row = is_strict and any(not shard.rows for _, shard in self._shards)
        options = {"mode": mode, "device": device, "output_dtype": settings.output_dtype(given)}
        is_chosen = "optimizer" in (config.fused_params or {})
        trains = is_chosen and not all(table.is_frozen for table in own.values())
        request = Request(Features(tables, features, None), self._rule, trains, options)
        self._index = rank.request(request)
        self._optimizer = _Optimizer(rank, own, self._rule)
        self._prefetched = deque[tuple[Fingerprint, Tensor]](maxlen=WHOLE_BATCHES)

    @property
    def config(self) -> Any:
        return self._config

    @property
    def fused_optimizer(self) -> FusedOptimizer:
        return self._optimizer

    @property
    def emb_module(self) -> None:
        """TorchRec looks here for an FBGEMM module."""

    def _offsets(self, features: Any) -> Tensor:
        """Returns the very offsets that the batch's prefetch had, so that a GPU reuses its plan.

        TorchRec splits a batch once for each call, and each part computes offsets of its own.
        """
        if (lengths := features.lengths_or_none()) is not None:
            for index, (known, offsets) in enumerate(self._prefetched):
                if known.matches(lengths):
                    del self._prefetched[index]
                    return offsets
        return cast("Tensor", features.offsets())

    def _call(
        self, features: Any, offsets: Tensor
    ) -> tuple[EmbeddingTables, tuple[Tensor, Tensor], Any]:
        sizes = features.stride_per_key_per_rank() if features.variable_stride_per_key() else None
        batch = self._translator.batch(features.values(), offsets, sizes)
        return self._rank.modules[self._index], batch, sizes

    @eager
    def forward(self, features: Any) -> Tensor:
        module, batch, sizes = self._call(features, self._offsets(features))
        for group in self._rule.param_groups:
            group["lr"] = self._optimizer.param_groups[0]["lr"]
        weights = features.weights_or_none() if module.mode else None
        if weights is not None and not weights.is_floating_point():
            weights = None
        for anchor, (table, _) in zip(module.parameters(), self._shards, strict=False):
            anchor.requires_grad_(not table.is_frozen)
        with self._checking_range(features.values(), batch[1]):
            out = module(*batch, weights)
        if torch.is_grad_enabled() and not out.requires_grad:
            # Every rank must take part in the backward pass's exchange, even for frozen tables.
            out = out.requires_grad_().clone()
        if out.requires_grad and not module.optimizer:
            for table, _ in self._shards:
                if not table.is_frozen:
                    out.register_hook(partial(_refuse_to_train, table.name))
        return self._translator.output(out, sizes)

    @contextmanager
    def _checking_range(self, ids: Tensor, offsets: Tensor) -> Iterator[None]:
        """Raises for an id out of range by the user's id and table, not by the shard's."""
        if self._has_spare_row:
            check_range(ids, offsets, self._shard_of_feature, self._row_wise)
        try:
            yield
        except IdOutOfRangeError:
            check_range(ids, offsets, self._shard_of_feature, self._row_wise)
            raise

    @eager
    def prefetch(self, features: Any) -> None:
        lengths = features.lengths_or_none()
        module, batch, _ = self._call(features, offsets := features.offsets())
        if lengths is not None and not lengths.is_cpu:
            self._prefetched.append((Fingerprint(lengths), offsets))
        with self._checking_range(features.values(), batch[1]):
            module.prefetch(*batch)

    def named_parameters_by_table(self) -> Iterator[tuple[str, Tensor]]:
        return iter(())

    def flush(self) -> None:
        """A `state_dict()` reads through the cache."""

    def purge(self) -> None:
        """Loading writes through the cache."""


def optimizer_of(config: Any, declared: Mapping[str, Declared]) -> tuple[Optimizer, dict[str, Any]]:
    """For a group of tables, with all of FBGEMM's arguments for it."""
    first = declared[config.embedding_tables[0].name]
    given = _arguments(config.fused_params or {}, first.optimizer_class)
    rule = settings.optimizer_for(given, first.whole.dtype)
    if given.get("weight_decay") and not rule.defaults["weight_decay"]:
        _warn("weight_decay is ignored: it needs Adam, or row-wise Adagrad and a weight_decay_mode")
    elif given.get("weight_decay") and first.optimizer_class is torch.optim.Adam:
        _warn("Adam's weight_decay is decoupled, like that of AdamW")
    return rule, given


def _refuse_to_train(table: str, _: Tensor) -> NoReturn:
    raise InvalidValueError(
        f'table "{table}" was opened for evaluation, because its checkpoint was trained with an '
        "optimizer that this model does not set; set that one to go on training, or pass "
        "reset_state=True to keep the rows and start another"
    )


def _warn(message: str) -> None:
    warnings.warn(f"as in FBGEMM, {message}", SsdtableWarning, stacklevel=1)


def _arguments(fused_params: Mapping[str, Any], chosen: type | None) -> dict[str, Any]:
    given = {"optimizer": EmbOptimType.EXACT_SGD, **fused_params}
    if chosen and (refused := next(filter(given.get, _REFUSED), None)):
        raise UnsupportedError(f"a table's fused optimizer has no {refused}; leave it out")
    if given.get("kv_zch_params"):
        raise UnsupportedError(
            "kv_zch_params is not a fused parameter; set use_virtual_table=True in a table's config"
        )
    if "betas" in given:
        given["beta1"], given["beta2"] = given["betas"]
    return given


class _Optimizer(FusedOptimizer):  # type: ignore[misc]
    """Its keys are those of TorchRec's own, so that checkpoints pass between the two."""

    def __init__(self, rank: Rank, tables: Mapping[str, Declared], rule: Optimizer) -> None:
        self._steps = {name: _Step(rank, table) for name, table in tables.items()}
        state: dict[Tensor, dict[str, object]] = {}
        for name, table in tables.items():
            own = state[table.placeholder] = dict[str, object]()
            for field in own_fields(rule, table.whole.dim):
                key = settings.STATE_NAMES[str(field.name)]
                own[f"{name}.{key}"] = as_tensor(rank, table, rule, field)
            if "betas" in rule.defaults:
                own[f"{name}.step"] = self._steps[name]
        params = {f"{name}.weight": table.placeholder for name, table in tables.items()}
        super().__init__(params, state, [{"params": list(state), "lr": rule.defaults["lr"]}])

    def step(self, closure: object = None) -> None:
        """Rows are updated in `backward()`."""

    def zero_grad(self, set_to_none: bool = False) -> None:
        pass

    def set_optimizer_step(self, step: int) -> None:
        for each in self._steps.values():
            each.load_state_dict({"step": torch.tensor(step)})


class _Step:
    """The count that Adam corrects its bias by."""

    def __init__(self, rank: Rank, table: Declared) -> None:
        self._rank, self._table = rank, table

    def _names(self) -> list[str]:
        return [shard.name(self._table.name) for shard in self._rank.own(self._table)]

    def state_dict(self) -> dict[str, Tensor]:
        return {"step": torch.tensor(step_of(self._rank.store, self._names()[0]))}

    def load_state_dict(self, state: Mapping[str, Tensor]) -> None:
        upkeep.set_step(self._rank.store, self._names(), int(state["step"]))


def as_tensor(
    rank: Rank, table: Declared, rule: Optimizer | None = None, field: Field | None = None
) -> TableTensor:
    """Its rows, or a field of their state. Each band of columns has a row-wise field of its own."""
    whole, bands = table.whole, sorted({shard.column for shard in table.whole.shards})
    dtype, rows = getattr(torch, "float32" if field else whole.dtype), whole.rows
    if rows is None:
        return VirtualTensor(table.name, whole.dim, dtype, (rank, table.name, field))
    row_wise = field is not None and field.row_wise

    def shards() -> list[tuple[Offsets, Window]]:
        part = partial(Part, rank.store, optimizer=rule, field=field.name if field else None)
        return [
            (
                (bands.index(s.column) * rows + s.row,) if row_wise else (s.row, s.column),
                Window(part(s.name(table.name)), range(s.rows)),
            )
            for s in rank.own(table)
        ]

    shape = (len(bands) * rows,) if row_wise else (rows, whole.dim)
    return TableTensor(table.name, shape, dtype, shards)
