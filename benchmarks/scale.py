"""The sizes of a real run, and of the toy one that checks the harness."""

from dataclasses import dataclass

from ssdtable import Table
from ssdtable.bench.workload import Workload


@dataclass(frozen=True)
class Scale:
    divisor: int
    rounds: int
    disk_bytes: int

    def rows(self, count: int) -> int:
        return max(1, count // self.divisor)

    def steps(self, count: int) -> int:
        return count if self.divisor == 1 else 2

    def workload(self, tables: int, rows: int, dim: int, bag_size: int, skew: float) -> Workload:
        shapes = [Table(f"t{index}", self.rows(rows), dim) for index in range(tables)]
        return Workload(shapes, max(2, self.rows(2048)), bag_size, skew)

    @property
    def zipf(self) -> Workload:
        return self.workload(8, 10**6, 64, 8, 1.05)


FULL = Scale(divisor=1, rounds=3, disk_bytes=40 << 30)
TOY = Scale(divisor=500, rounds=1, disk_bytes=1 << 30)
