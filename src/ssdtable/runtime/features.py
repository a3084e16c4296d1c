"""How a batch's features map to tables, and to the output."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ssdtable.cache import budget
from ssdtable.errors import InvalidValueError
from ssdtable.optim.base import Optimizer, state_fields
from ssdtable.runtime.planning.layout import Feature, Layout, TableFeatures
from ssdtable.store.table import Table

_MOST_TABLES = 2**16  # a directory numbers its tables in 16 bits


@dataclass(frozen=True)
class Features:
    tables: Sequence[Table]
    table_of_feature: Sequence[int]
    means: Sequence[bool] | None  # by table; None for unpooled rows

    def __post_init__(self) -> None:
        if len(self.tables) > _MOST_TABLES:
            raise InvalidValueError(f"a module has at most {_MOST_TABLES} tables")

    def pooled_by(self, pooling: str | None) -> "Features":
        """Takes a batch's `pooling`."""
        if pooling is None:
            return self
        means = None if pooling == "none" else [pooling == "mean"] * len(self.tables)
        return replace(self, means=means)

    def by_width(self) -> list[list[int]]:
        groups: dict[tuple[int, str], list[int]] = {}
        for index, table in enumerate(self.tables):
            groups.setdefault((table.dim, table.dtype), []).append(index)
        return list(groups.values())

    def needs(self, optimizer: Optimizer | None) -> list[budget.Need]:
        needs = []
        for members in self.by_width():
            shape, rows = self.tables[members[0]], [self.tables[i].rows for i in members]
            state_floats = sum(field.count for field in state_fields(optimizer, shape.dim))
            needs.append(
                budget.Need(
                    shape.row_bytes + 4 * state_floats,
                    None if None in rows else sum(filter(None, rows)),
                    sum(map(set(members).__contains__, self.table_of_feature)),
                    len(members),
                )
            )
        return needs

    @property
    def columns(self) -> int:
        if self.means is None:
            return self.tables[0].dim
        return sum(self.tables[table].dim for table in self.table_of_feature)

    def layout(self, members: Sequence[int]) -> Layout:
        starts = accumulate((self.tables[t].dim for t in self.table_of_feature), initial=0)
        of_table: dict[int, list[Feature]] = {table: [] for table in members}
        for index, (table, column) in enumerate(zip(self.table_of_feature, starts, strict=False)):
            if table in of_table:
                mean = self.means is not None and self.means[table]
                of_table[table].append(Feature(index, column, mean))
        tables = [
            TableFeatures(self.tables[table].name, self.tables[table].rows, features)
            for table, features in of_table.items()
        ]
        pooled = self.means is not None
        return Layout(tables, len(self.table_of_feature), self.columns, pooled)
