"""The module, which translates FBGEMM's calls for an `EmbeddingTables`."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (
    BackendType,
    BoundsCheckMode,
    EmbeddingLocation,
    PoolingMode,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import WeightDecayMode
from torch import Tensor

from ssdtable._arguments import integer, real
from ssdtable._eager import eager
from ssdtable._sizes import GIB, MIB
from ssdtable.cache.directory import DEVICE, HOST
from ssdtable.errors import InvalidValueError, SsdtableWarning, UnsupportedError
from ssdtable.fbgemm import batches, settings, stores
from ssdtable.fbgemm.batches import Sizes
from ssdtable.fbgemm.stored_weights import StoredWeights, state_of
from ssdtable.fbgemm.weights import Weights
from ssdtable.fbgemm.zero_collision import ZeroCollision
from ssdtable.nn.embedding_tables import EmbeddingTables
from ssdtable.nn.window import Part, Window
from ssdtable.optim import Optimizer
from ssdtable.optim.base import own_fields
from ssdtable.runtime.batch import on_cpu, weights_for
from ssdtable.runtime.features import Features
from ssdtable.store import Store, Table, Uniform, upkeep

_ROWS_PER_SET = 32
_SMALLEST_CHUNK_BYTES = 1 * MIB
_READER_MEMORY = 16 * MIB
_NOT_WITH_ZCH = {"bulk_init_chunk_size": "a stored row for every possible id"}


class SSDTableBatchedEmbeddingBags(torch.nn.Module):
    """Takes the arguments and calls of `fbgemm_gpu.tbe.ssd.SSDTableBatchedEmbeddingBags`.

    The module is on the current GPU if there is one. Its attribute `tables` is the
    `EmbeddingTables` that does the work, and `store` is the `Store` that holds the rows.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None,
        cache_sets: int,
        ssd_storage_directory: str,
        ssd_rocksdb_shards: int = 1,
        ssd_memtable_flush_period: int = -1,
        ssd_memtable_flush_offset: int = -1,
        ssd_l0_files_per_compact: int = 4,
        ssd_rate_limit_mbps: int = 0,
        ssd_size_ratio: int = 10,
        ssd_compaction_trigger: int = 8,
        ssd_rocksdb_write_buffer_size: int = 2 * GIB,
        ssd_max_write_buffer_num: int = 4,
        ssd_cache_location: EmbeddingLocation = EmbeddingLocation.MANAGED,
        ssd_uniform_init_lower: float = -0.01,
        ssd_uniform_init_upper: float = 0.01,
        ssd_block_cache_size_per_tbe: int = 0,
        weights_precision: SparseType = SparseType.FP32,
        output_dtype: SparseType = SparseType.FP32,
        optimizer: EmbOptimType = EmbOptimType.EXACT_ROWWISE_ADAGRAD,
        stochastic_rounding: bool = True,
        gradient_clipping: bool = False,
        max_gradient: float = 1.0,
        max_norm: float = 0.0,
        learning_rate: float = 0.01,
        eps: float = 1e-8,
        momentum: float = 0.9,
        weight_decay: float = 0.0,
        weight_decay_mode: WeightDecayMode = WeightDecayMode.NONE,
        eta: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        counter_based_regularization: object = None,
        cowclip_regularization: object = None,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        bounds_check_mode: BoundsCheckMode = BoundsCheckMode.WARNING,
        ps_hosts: object = None,
        ps_max_key_per_request: int | None = None,
        ps_client_thread_num: int | None = None,
        ps_max_local_index_length: int | None = None,
        tbe_unique_id: int = -1,
        use_passed_in_path: int = True,
        gather_ssd_cache_stats: bool | None = False,
        stats_reporter_config: object = None,
        l2_cache_size: int = 0,
        prefetch_pipeline: bool = False,
        uvm_host_mapped: bool = False,
        enable_async_update: bool = True,
        bulk_init_chunk_size: int = 0,
        lazy_bulk_init_enabled: bool = False,
        backend_type: BackendType = BackendType.SSD,
        kv_zch_params: object = None,
        enable_raw_embedding_streaming: bool = False,
        res_params: object = None,
        flushing_block_size: int = 2_000_000_000,
        table_names: list[str] | None = None,
        use_rowwise_bias_correction: bool = False,
        optimizer_state_dtypes: dict[str, SparseType] = {},  # noqa: B006 (FBGEMM's default)
        pg: object = None,
    ) -> None:
        super().__init__()
        given = {name: value for name, value in locals().items() if name != "self"}
        dtype = settings.choice("weights_precision", weights_precision, settings.PRECISIONS)
        settings.choice("backend_type", backend_type, {"SSD": None})
        self._rule = settings.optimizer_for(given, dtype)
        init = Uniform(ssd_uniform_init_lower, ssd_uniform_init_upper)
        tables = _tables(embedding_specs, table_names, dtype, init)
        self.kv_zch_params = kv_zch_params
        self._zch = None if kv_zch_params is None else ZeroCollision(kv_zch_params, tables)
        if self._zch:
            settings.refuse(given, _NOT_WITH_ZCH, " with kv_zch_params")
            tables = self._zch.tables
        chunk_bytes = integer("bulk_init_chunk_size", bulk_init_chunk_size, 0)
        on_gpu, sets = torch.cuda.is_available(), integer("cache_sets", cache_sets, 1)
        self.tables = EmbeddingTables(
            tables,
            mode=settings.choice("pooling_mode", pooling_mode, settings.MODES),
            feature_table_map=feature_table_map,
            device="cuda" if on_gpu else "cpu",
            path=stores.next_path(ssd_storage_directory),
            cache=_cache_bytes(tables, sets, self._rule, DEVICE if on_gpu else HOST),
            host_cache=int(real("l2_cache_size", l2_cache_size, 0) * GIB),
            optimizer=self._rule,
            output_dtype=settings.output_dtype(given),
            fused=True,
            distributed="local",
        )
        self.store = self.tables.store
        # As in FBGEMM, a run that saved nothing leaves nothing behind.
        upkeep.remove_unless_committed(self.store, self)
        if chunk_bytes and not lazy_bulk_init_enabled:
            self.store.bulk_init(chunk_bytes=max(chunk_bytes, _SMALLEST_CHUNK_BYTES))

        self.embedding_specs, self.table_names = embedding_specs, table_names or []
        self.feature_table_map = list(self.tables.feature_table_map)
        self.optimizer, self.weights_precision = optimizer, weights_precision
        self.output_dtype, self.pooling_mode = output_dtype.as_int(), pooling_mode
        self.prefetch_pipeline, self.step = prefetch_pipeline, 0
        self._translator = batches.Translator([tables[i] for i in self.feature_table_map], given)
        self.total_D, self.max_D = sum(self._translator.dims), max(self._translator.dims)

    @property
    def current_device(self) -> torch.device:
        """The cache and the output are on this device."""
        return self.tables.device

    def _batch(
        self, indices: Tensor, offsets: Tensor, sizes: Sizes | None
    ) -> tuple[Tensor, Tensor]:
        if sizes is not None and self.tables.mode is None:
            raise UnsupportedError("a batch size for each feature needs pooling")
        return self._translator.batch(indices, offsets, sizes)

    @eager
    def prefetch(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        forward_stream: object = None,
        batch_size_per_feature_per_rank: Sizes | None = None,
    ) -> None:
        """Starts reading a later batch's rows. Calling it is optional, and changes no result."""
        self.tables.prefetch(*self._batch(indices, offsets, batch_size_per_feature_per_rank))

    @eager
    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        weights: Tensor | None = None,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: Sizes | None = None,
        vbe_output: Tensor | None = None,
        vbe_output_offsets: Tensor | None = None,
    ) -> Tensor:
        """Looks a batch up, in FBGEMM's layout. The backward pass then updates its rows."""
        if vbe_output is not None or vbe_output_offsets is not None:
            raise UnsupportedError("vbe_output is not supported; copy the result into it")
        if weights is not None and per_sample_weights is None:
            message = "weights= changes no result, as in FBGEMM; did you mean per_sample_weights=?"
            warnings.warn(message, SsdtableWarning, stacklevel=1)
        sizes = batch_size_per_feature_per_rank
        ids, offsets = self._batch(indices, offsets, sizes)
        factors = weights_for(ids, per_sample_weights)
        if factors is not None and feature_requires_grad is not None:
            if feature_requires_grad.shape != (len(self.feature_table_map),):
                raise InvalidValueError(
                    f"feature_requires_grad must have {len(self.feature_table_map)} entries"
                )
            wanted = batches.per_id(feature_requires_grad.cpu().bool(), ids, on_cpu(offsets))
            factors = factors.where(wanted.to(factors.device), factors.detach())
        if self._zch:
            self._zch.expire_if_due(self.store)
        out = self.tables(ids, offsets, factors)
        self.step += 1
        return self._translator.output(out, sizes)

    def flush(self, force: bool = False) -> None:
        """Commits the store, which makes every update so far durable."""
        self.tables.commit()

    def close(self) -> None:
        """Commits and closes the store."""
        self.tables.close()

    def create_rocksdb_hard_link_snapshot(self) -> None:
        """Takes the snapshot "step-N" or, if that is taken, "step-N-2" and so on."""
        name, taken = f"step-{self.step}", self.store.snapshots
        names = [name, *(f"{name}-{count + 2}" for count in range(len(taken)))]
        self.store.snapshot(next(each for each in names if each not in taken))

    def set_learning_rate(self, lr: float) -> None:
        """Sets the learning rate of all the tables."""
        for group in self._rule.param_groups:
            group["lr"] = real("lr", float(lr), 0)

    def get_learning_rate(self) -> float:
        """Returns the learning rate, which all the tables share."""
        return float(self._rule.param_groups[0]["lr"])

    def split_embedding_weights(
        self, no_snapshot: bool = True, should_flush: bool = False
    ) -> tuple[Sequence[Weights | StoredWeights], list[Tensor] | None, list[Tensor] | None, None]:
        """Returns four results, of which the first has an object for each table that reads rows.

        An object reads rows only when it is asked for them. With `no_snapshot=False`, the call
        commits, and the objects go on showing that commit.

        With `kv_zch_params`, an object has only the stored rows. The second result then has their
        global ids, and the third the number of those in each bucket. All other results are None.
        """
        parts = self._parts(no_snapshot)
        if not (zch := self._zch):
            return [Weights(part) for part in parts], None, None, None
        weights = {part.table: StoredWeights(part, zch.first_id(part.table)) for part in parts}
        counts = [zch.ids_per_bucket(name, each.ids) for name, each in weights.items()]
        return list(weights.values()), [each.ids for each in weights.values()], counts, None

    def debug_split_embedding_weights(self) -> list[Tensor]:
        """Returns a copy of each whole table, so the tables must fit in memory."""
        return [weights.full_tensor() for weights in self.split_embedding_weights()[0]]

    def split_optimizer_states(
        self, sorted_id_tensor: object = None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[list[Tensor]]:
        """Returns the same tensors as `get_optimizer_state`, in a list for each table."""
        return [
            list(state.values())
            for state in self.get_optimizer_state(sorted_id_tensor, no_snapshot)
        ]

    def get_optimizer_state(
        self, sorted_id_tensor: object = None, no_snapshot: bool = True, should_flush: bool = False
    ) -> list[dict[str, Tensor]]:
        """Returns a dict of state for each table, with "momentum1" and, for Adam, "momentum2".

        Writing to one of the tensors sets the state. With `kv_zch_params`, they are instead copies
        of the state of each table's ids in `sorted_id_tensor`.
        """
        if zch := self._zch:
            parts = self._parts(no_snapshot)
            if not isinstance(sorted_id_tensor, Sequence) or len(sorted_id_tensor) != len(parts):
                raise InvalidValueError(
                    f"with kv_zch_params, sorted_id_tensor must have the ids of each of "
                    f"{len(parts)} tables, as split_embedding_weights() gives them"
                )
            states = [
                state_of(part, zch.first_id(part.table), self._rule, ids)
                for part, ids in zip(parts, sorted_id_tensor, strict=True)
            ]
            return [{settings.STATE_NAMES[n]: v for n, v in each.items()} for each in states]
        names = [str(field.name) for field in own_fields(self._rule, 1)]
        return [
            {
                settings.STATE_NAMES[name]: Window(part._replace(optimizer=self._rule, field=name))
                for name in names
            }
            for part in self._parts(no_snapshot)
        ]

    def _parts(self, live: bool) -> list[Part]:
        reader = None
        if not live:
            self.flush()
            reader = Store.open(self.store.path, True, io_memory=_READER_MEMORY)
        return [Part(self.store, t.name, reader=reader, owner=self) for t in self.tables.tables]


def _tables(specs: Any, names: Sequence[str] | None, dtype: str, init: Uniform) -> list[Table]:
    if not isinstance(specs, Sequence) or not all(
        isinstance(spec, Sequence) and len(spec) == 2 for spec in specs
    ):
        raise InvalidValueError(f"embedding_specs must be a list of (rows, dim), not {specs!r:.80}")
    if names and len(names) != len(specs):
        raise InvalidValueError(f"table_names has {len(names)} names, for {len(specs)} tables")
    names = names or [f"table_{index}" for index in range(len(specs))]
    # TorchRec gives the shards of one table the same name.
    names = [f"{n}_{i}" if names.count(n) > 1 else n for i, n in enumerate(names)]
    return [
        Table(name, integer("rows", rows, 1), dim, dtype, init)
        for name, (rows, dim) in zip(names, specs, strict=True)
    ]


def _cache_bytes(tables: Sequence[Table], sets: int, optimizer: Optimizer, directory: str) -> int:
    """Room for so many rows, shared out by table."""
    each = -(-sets * _ROWS_PER_SET // max(1, len(tables)))
    needs = Features(tables, range(len(tables)), None).needs(optimizer)
    return sum(need.bytes(need.slots(each), directory) for need in needs)
