"""Many tables in one call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from torch import Tensor

from ssdtable._arguments import integer, one_of
from ssdtable._eager import eager
from ssdtable.cache.device.devices import Device
from ssdtable.errors import InvalidTypeError, InvalidValueError
from ssdtable.nn.module import TableModule
from ssdtable.nn.options import Options
from ssdtable.runtime import scaling
from ssdtable.runtime.batch import Batch, signed, vector, weights_for
from ssdtable.runtime.features import Features
from ssdtable.store.table import Table, table_list

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from typing_extensions import Unpack


class EmbeddingTables(TableModule):
    """Looks up bags of ids in several tables with one call, whose input has FBGEMM's layout. It
    takes the keywords of `TableModule`.

    Args:
        tables: They may differ in dim and dtype.
        mode: It is "sum" or "mean", or a list with one of those for each table. None gives unpooled
            rows, and needs tables of one dim.
        feature_table_map: It lists, for each feature, the index of that feature's table in
            `tables`. By default each table has one feature.

    `mode` and `feature_table_map` are attributes too.
    """

    _if_scaled = staticmethod(scaling.warn)  # FBGEMM's operator applies a scaled gradient too

    def __init__(
        self,
        tables: Iterable[Table],
        *,
        mode: str | Sequence[str] | None = "sum",
        feature_table_map: Sequence[int] | None = None,
        device: Device = None,
        **options: Unpack[Options],
    ) -> None:
        listed = table_list(tables)
        if not listed:
            raise InvalidValueError("tables is empty; give at least one Table")
        features = Features(
            listed, _feature_tables(feature_table_map, listed), _means(mode, listed)
        )
        super().__init__(features, device, options)
        self.mode = mode
        self.feature_table_map = tuple(features.table_of_feature)

    @property
    def tables(self) -> list[Table]:
        """This lists the tables in the order given, which `feature_table_map` refers to."""
        return self._groups.tables()

    @eager
    def forward(
        self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Looks up `F` features of `B` samples.

        Args:
            indices: It has `N` ids, feature by feature and, within each, sample by sample.
            offsets: It has `F * B + 1` entries: where each bag starts in `indices`, and then `N`.
            per_sample_weights: Each id's row is multiplied by its entry in these `N` factors.

        Returns:
            The result is `[B, sum of the features' dims]`, or `[N, dim]` with `mode=None`.
        """
        return self._cast(self._look_up(_batch(indices, offsets, per_sample_weights)))

    def _upcoming(
        self, indices: Tensor, offsets: Tensor | None = None, *_: Any, **__: Any
    ) -> Batch:
        if offsets is None:
            raise InvalidTypeError("prefetching for EmbeddingTables needs both indices and offsets")
        return _batch(indices, offsets, None)

    def read(self, table: str, ids: Tensor | ArrayLike) -> Tensor:
        """Returns the named table's current rows as `[*ids.shape, dim]`, outside autograd."""
        return self._read(table, ids)

    def write(self, table: str, ids: Tensor | ArrayLike, rows: Tensor | ArrayLike) -> None:
        """Sets rows of the named table, as `Store.write` does."""
        self._groups.check()
        self.store.write(table, signed(ids), rows)

    def extra_repr(self) -> str:
        shapes = ", ".join(f"{t.name}: {t.rows}x{t.dim}" for t in self._groups.features.tables)
        return f"[{shapes}], mode={self.mode!r}, path={str(self.store.path)!r}"


def _batch(indices: Tensor, offsets: Tensor, weights: Tensor | None) -> Batch:
    ids = vector("indices", indices)
    return Batch(ids, vector("offsets", offsets), True, weights_for(ids, weights))


def _feature_tables(given: Sequence[int] | None, tables: Sequence[Table]) -> list[int]:
    if given is None:
        return list(range(len(tables)))
    if not isinstance(given, Iterable):
        raise InvalidTypeError(f"feature_table_map must be a list of indices, not {given!r}")
    last = len(tables) - 1
    indices = [integer(f"feature_table_map[{i}]", table, 0, last) for i, table in enumerate(given)]
    if unused := set(range(len(tables))) - set(indices):
        name = tables[min(unused)].name
        raise InvalidValueError(f'feature_table_map gives table "{name}" no feature')
    return indices


def _means(mode: str | Sequence[str] | None, tables: Sequence[Table]) -> list[bool] | None:
    if mode is None:
        if len(dims := sorted({table.dim for table in tables})) > 1:
            raise InvalidValueError(f"mode=None needs tables of one dim, not of {dims}")
        return None
    modes = mode if isinstance(mode, list | tuple) else [mode] * len(tables)
    if len(modes) != len(tables):
        raise InvalidValueError(f"mode has {len(modes)} entries, for {len(tables)} tables")
    return [one_of("mode", each, ("sum", "mean")) == "mean" for each in modes]
