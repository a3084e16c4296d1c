"""What `Embedding` and `EmbeddingBag` share."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ssdtable._eager import eager
from ssdtable._sizes import Size
from ssdtable.cache.device.devices import Device
from ssdtable.errors import InvalidTypeError, InvalidValueError, NoWeightError
from ssdtable.nn.lookups import Lookups, Rules, checked_rules
from ssdtable.nn.module import TableModule
from ssdtable.nn.options import Options
from ssdtable.nn.replicas import REPLICATED, check_not_replicated
from ssdtable.nn.weight.owner import Owner, Replacing
from ssdtable.nn.weight.tensor import Weight, weight_of
from ssdtable.nn.window import Part
from ssdtable.runtime.batch import signed
from ssdtable.runtime.features import Features
from ssdtable.store.arrays import as_array
from ssdtable.store.init import Init, Normal
from ssdtable.store.inspection import has_stored, table_of
from ssdtable.store.table import DTYPES, Table

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

_Module = TypeVar("_Module", bound="SingleTable")


class TableOptions(Options, total=False):
    """See `SingleTable`."""

    name: str
    init: Init
    overwrite: bool
    admit_after: int | None
    sketch_bytes: Size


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
    """This is the base of `Embedding` and `EmbeddingBag`, which have one table each. With
    `num_embeddings=None`, any int64 is an id.

    Keyword arguments, beside those of `TableModule`:
        name: The table has this name in the store. The default is "weight".
        init: A new table's rows come from this distribution, or from a `FromFiles`. The default is
            `Normal(0, 1)`, as in torch.
        overwrite: If it is true, `from_pretrained`, `torch.nn.init` and `weight.copy_` may replace
            rows that the table has stored already.
        admit_after, sketch_bytes: These are as for `Table`.

    `name` and torch's arguments are attributes too.
    """

    _replacing = Replacing(False, False, False)  # for pickles that lack it

    def __init__(self, given: TorchArguments, mean: bool | None, options: TableOptions) -> None:
        table = Table(
            options.pop("name", "weight"),
            given.num_embeddings,
            given.embedding_dim,
            given.dtype or _dtype_for(given.weight),  # type: ignore[arg-type]
            options.pop("init", Normal()),
            admit_after=options.pop("admit_after", None),
            sketch_bytes=options.pop("sketch_bytes", Table.sketch_bytes),
        )
        shape = tuple(getattr(given.weight, "shape", ()))
        if given.weight is not None and shape != (table.rows, table.dim):
            raise InvalidValueError(f"the weight has shape {shape}, not {(table.rows, table.dim)}")
        earlier = {*vars(self), *vars(torch.nn.Module()), "mode", "include_last_offset"}
        self.name = table.name
        self.embedding_dim = table.dim
        self.padding_idx = checked_rules(given, table.rows).padding_idx
        if given.max_norm is not None and not options.get("read_only"):
            check_not_replicated(options.get("distributed"), "max_norm=", "a lookup")
        self.max_norm, self.norm_type = given.max_norm, given.norm_type
        self.scale_grad_by_freq, self.sparse = given.scale_grad_by_freq, given.sparse
        overwrite = options.pop("overwrite", False)
        if overwrite and given.weight is not None:
            options["reset_state"] = True
        if given.weight is not None and options.get("store") is None:
            options.setdefault("read_only", False)
        self._source = given.weight, overwrite
        features = Features(
            [replace(table, zero_id=self.padding_idx)], [0], None if mean is None else [mean]
        )
        super().__init__(features, given.device, options)
        del self._source
        found = (
            given.weight is None and not self.store.read_only and has_stored(self.store, self.name)
        )
        seeded = options.get("seed") is not None or options.get("distributed") == REPLICATED
        self._replacing = Replacing(overwrite, found, seeded)
        self._attributes = (*(vars(self).keys() - earlier), "_attributes")

    def _fill(self) -> None:
        store, (weight, overwrite) = self.store, self._source
        if weight is not None:
            if not overwrite and has_stored(store, self.name):
                raise InvalidValueError(
                    f'table "{self.name}" at {store.path} has stored rows; open it with '
                    f"{type(self).__name__}(..., path=...), or pass overwrite=True to replace them"
                )
            store.bulk_load(self.name, weight, overwrite=True)

    def _weight_keys(self) -> dict[str, str]:
        return {self.name: "weight"}

    @property
    def num_embeddings(self) -> int | None:
        """The table has this many rows now. It is None if any int64 is an id."""
        return table_of(self.store, self.name).rows

    @property
    @eager
    def weight(self) -> Weight:
        """This is the table as a tensor whose values stay in the store. It is not a Parameter.

        It can be indexed, looked up, written, initialised and, without gradients, multiplied. Any
        other operation that needs every row raises `NoWeightError`.
        """
        anchors = self._anchors()
        owner = Owner(
            Part(self.store, self.name, owner=self),
            self._groups,
            self._lookups,
            anchors[0] if anchors else None,
            self._set_trainable,
            self._replacing,
        )
        return weight_of(owner, self.output_dtype)

    def reset_parameters(self) -> None:
        """Draws new rows from `Normal(0, 1)`, as torch does. The table must be untrained."""
        self.weight.draw("reset_parameters", Normal(), zero_id=self.padding_idx)

    def _lookups(self, rules: Rules, *, detached: bool = False) -> Lookups:
        if self._replica and rules.max_norm is not None:
            check_not_replicated(self._distributed, "max_norm=", "a lookup")
        look_up = partial(self._look_up, detached=True) if detached else self._look_up
        return Lookups(look_up, self._groups, self.store, rules)

    def read(self, ids: Tensor | ArrayLike) -> Tensor:
        """Returns the current rows of these ids as `[*ids.shape, dim]`, outside autograd."""
        return self._read(self.name, ids)

    def write(self, ids: Tensor | ArrayLike, rows: Tensor | ArrayLike) -> None:
        """Sets the rows of these ids, as `Store.write` does."""
        self._groups.check()
        self.store.write(self.name, signed(ids), rows)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        elif not self.weight.is_same(value):
            raise NoWeightError(
                f'the weight of table "{self.name}" cannot be replaced, or tied to another '
                "layer's, because its rows are in a store; set them with weight.data.copy_(rows) "
                "or write(ids, rows), share them with tied_to, or pass "
                f'exclude=["{self.name}"] to offload'
            )

    def extra_repr(self) -> str:
        usual = {"padding_idx": None, "max_norm": None, "norm_type": 2, "scale_grad_by_freq": False}
        given = "".join(f", {k}={getattr(self, k)}" for k in usual if getattr(self, k) != usual[k])
        rows = self._groups.features.tables[0].rows
        return f"{rows}, {self.embedding_dim}{given}, path={str(self.store.path)!r}"


def share_table(module: SingleTable, target: torch.nn.Module) -> None:
    """Gives `target` the module's table, with its cache, anchor and settings."""
    vars(target).update({name: getattr(module, name) for name in module._attributes})  # noqa: SLF001
    target._parameters.update(zip(module._anchor_names(), module._anchors(), strict=True))  # noqa: SLF001


def twin_of(module: SingleTable, kind: type[_Module]) -> _Module:
    if not isinstance(module, SingleTable):
        raise InvalidTypeError(
            f"tied_to takes an ssdtable.Embedding or EmbeddingBag, not a {type(module).__name__}"
        )
    twin = kind.__new__(kind)
    torch.nn.Module.__init__(twin)
    share_table(module, twin)
    return twin.train(module.training)


def note_rows_are_its_own(module: SingleTable) -> None:
    """Says that the table's stored rows were written for this module, and not found by it."""
    module._replacing = module._replacing._replace(found_rows=False)  # noqa: SLF001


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
