"""What `Embedding` and `EmbeddingBag` share."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from ssdtable._arguments import INT64_MAX, INT64_MIN, integer
from ssdtable.cache.devices import Device
from ssdtable.errors import InvalidValueError, NoWeightError, UnsupportedError
from ssdtable.nn.batch import Batch, integers
from ssdtable.nn.features import Features
from ssdtable.nn.module import TableModule
from ssdtable.nn.options import Options
from ssdtable.store import access
from ssdtable.store.arrays import as_array
from ssdtable.store.init import Init, Normal
from ssdtable.store.store import Store
from ssdtable.store.table import DTYPES, Table

if TYPE_CHECKING:
    from numpy.typing import ArrayLike


class TableOptions(Options, total=False):
    """See `SingleTable`."""

    name: str
    init: Init
    overwrite: bool


class TorchArguments(NamedTuple):
    """Those that both of torch's modules take."""

    num_embeddings: int | None
    embedding_dim: int
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool
    weight: Any
    device: Device
    dtype: torch.dtype | str | None


class SingleTable(TableModule):
    """A module with one table. `num_embeddings=None` makes any int64 an id.

    Keyword arguments, beside those of `TableModule`:
        name: The table's name in the store; "weight".
        init: The distribution of a new table's rows; `Normal(0, 1)`, as in torch.
        overwrite: Lets `from_pretrained` replace a table's stored rows and optimizer state.
    """

    def __init__(self, given: TorchArguments, mean: bool | None, options: TableOptions) -> None:
        if given.max_norm is not None or given.scale_grad_by_freq:
            raise UnsupportedError("max_norm and scale_grad_by_freq are not supported")
        table = Table(
            options.pop("name", "weight"),
            given.num_embeddings,
            given.embedding_dim,
            given.dtype or _dtype_for(given.weight),  # type: ignore[arg-type]
            options.pop("init", Normal()),
        )
        shape = tuple(getattr(given.weight, "shape", ()))
        if given.weight is not None and shape != (table.rows, table.dim):
            raise InvalidValueError(f"the weight has shape {shape}, not {(table.rows, table.dim)}")
        self.name = table.name
        self.embedding_dim = table.dim
        self.padding_idx = _padding_id(given.padding_idx, table.rows)
        self.max_norm, self.norm_type = given.max_norm, given.norm_type
        self.scale_grad_by_freq, self.sparse = given.scale_grad_by_freq, given.sparse
        overwrite = options.pop("overwrite", False)
        if overwrite and given.weight is not None:
            options["reset_state"] = True
        self._source = given.weight, overwrite
        features = Features(
            [replace(table, zero_id=self.padding_idx)], [0], None if mean is None else [mean]
        )
        super().__init__(features, given.device, options)
        del self._source

    def _fill(self, store: Store) -> None:
        weight, overwrite = self._source
        database = store._database
        if weight is not None:
            if not overwrite and access.has_stored(database, database.manifest[self.name]):
                raise InvalidValueError(
                    f'table "{self.name}" at {store.path} has stored rows; open it with '
                    f"{type(self).__name__}(..., path=...), or pass overwrite=True to replace them"
                )
            store.bulk_load(self.name, weight, overwrite=True)

    def _weight_keys(self) -> dict[str, str]:
        return {self.name: "weight"}

    @property
    def num_embeddings(self) -> int | None:
        return self.store.tables[self.name].rows

    def _upcoming(self, input: Tensor, *others: Any, **named: Any) -> Batch:
        ids = integers("input", input)
        return Batch.of_one_bag(ids if self.padding_idx is None else ids[ids != self.padding_idx])

    def read(self, ids: Tensor | ArrayLike) -> Tensor:
        """The current rows, `[*ids.shape, dim]`, outside autograd."""
        return self._read(self.name, ids)

    def write(self, ids: Tensor | ArrayLike, rows: Tensor | ArrayLike) -> None:
        """Sets rows: see `Store.write`."""
        self._groups.check()
        self.store.write(self.name, ids, rows)

    def __getattr__(self, name: str) -> Any:
        if name == "weight":
            raise NoWeightError(
                f"{type(self).__name__} has no .weight, because its rows are in a store; "
                "use read(ids), write(ids, rows), store.scan(name), or init= for first values"
            )
        return super().__getattr__(name)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        rows = self._groups.features.tables[0].rows
        return f"{rows}, {self.embedding_dim}{padding}, path={str(self.store.path)!r}"


def pretrained(embeddings: Any, freeze: bool, options: TableOptions) -> Any:
    """Checks the arguments of `from_pretrained`, settles its optimizer, and returns the weight."""
    weight = embeddings if hasattr(embeddings, "shape") else as_array("embeddings", embeddings)
    if len(weight.shape) != 2:
        raise InvalidValueError(f"embeddings has shape {tuple(weight.shape)}; it must be 2-D")
    if freeze and options.setdefault("optimizer", None) is not None:
        raise InvalidValueError("from_pretrained freezes by default; pass freeze=False to train")
    if not freeze and options.get("optimizer") is None:
        raise InvalidValueError("freeze=False needs optimizer=, one from ssdtable.optim")
    return weight


def _dtype_for(weight: Any) -> str:
    name = str(getattr(weight, "dtype", "")).removeprefix("torch.")
    return name if name in DTYPES else "float32"


def _padding_id(index: int | None, rows: int | None) -> int | None:
    if index is None:
        return None
    if rows is None:
        return integer("padding_idx", index, INT64_MIN, INT64_MAX)
    return integer("padding_idx", index, -rows, rows - 1) % rows
