"""`ssdtable plan`."""

from argparse import Namespace
from importlib.util import find_spec
from typing import Any

from ssdtable import _core, optim
from ssdtable._arguments import integer, one_of, real
from ssdtable._sizes import MIB, format_size
from ssdtable.bench.sizing import Run, Sizing
from ssdtable.bench.traces import Wanted, read_trace
from ssdtable.cli.display import advising, print_json, print_table, status_line
from ssdtable.errors import InvalidValueError, MissingExtraError
from ssdtable.store.inspection import recommended_io_memory
from ssdtable.store.table import DTYPES, Table
from ssdtable.store.tensors.choosing import absolute

_SUMMARY = "{samples:,} samples in {steps:,} steps, with {distinct:,} distinct rows"
_HEADER = "cache", "rows", "hit rate", "of distinct", "reads/step", "writes/step", "SSD writes/day"


def run(arguments: Namespace) -> int:
    if arguments.plot and not find_spec("matplotlib"):
        raise MissingExtraError("--plot needs matplotlib: pip install 'ssdtable[plot]'")
    table = Table("ids", None, arguments.dim, one_of("--dtype", arguments.dtype, DTYPES))
    settings = Run(
        table.dim,
        table.dtype,
        getattr(optim, arguments.optimizer)(),
        integer("--batch-size", arguments.batch_size, 1),
        integer("--lookahead", arguments.lookahead, 0, _core.MOST_ANNOUNCED // 2),
        real("--steps-per-second", arguments.steps_per_second, 0),
        real("--write-ratio", arguments.write_ratio, 1),
    )
    given = arguments.stored_rows
    stored = None if given is None else integer("--stored-rows", given, 1)
    with advising(), status_line() as announce:
        announce("Reading ids")
        samples = integer("--samples", arguments.samples, 1)
        wanted = Wanted(samples, arguments.columns, arguments.bag_columns, arguments.header)
        columns, left_out, bags = read_trace(absolute(arguments.ids), wanted)
        announce("Replaying them")
        sizing = Sizing(columns, settings)
        sizes = [sizing.at(size) for size in arguments.cache or sizing.usual_sizes()]
    names = [column.name for column in columns]
    counts = {key: getattr(sizing, key) for key in ("samples", "steps", "distinct")}
    stored = stored or sizing.distinct
    counts |= {"stored_rows": stored, "io_memory": recommended_io_memory(stored)}
    if arguments.json:
        print_json({"columns": names, "left_out": left_out, "bags": bags, **counts, "sizes": sizes})
    else:
        print(_SUMMARY.format(**counts))
        print(f"A table for each of the columns {ascii(names)[1:-1]}")
        if bags:
            print(f"Split into bags of ids, unless --bag-columns is none: {ascii(bags)[1:-1]}")
        if left_out:
            print(f"Left out, unless --columns names them: {ascii(left_out)[1:-1]}")
        print()
        print_table(_HEADER, list(map(_line, sizes)))
        print(f"\nA day is at {settings.steps_per_second:g} steps a second.", end=" ")
        print(f"Rows stored beforehand add {sizing.distinct / sizing.steps:,.1f} reads a step.")
        print(
            f'For {stored:,} stored rows, use io_memory="{counts["io_memory"] // MIB}MiB".', end=""
        )
        print("" if given else " If a whole run will store more, pass --stored-rows.")
    if arguments.plot:
        _plot(arguments.plot, sorted(sizes, key=lambda size: size["cache_bytes"]))
    return 0


def _line(size: dict[str, Any]) -> list[str]:
    return [
        format_size(size["cache_bytes"]),
        f"{size['rows']:,}",
        *(f"{size[key]:.1%}" for key in ("hit_rate", "distinct_hit_rate")),
        *(f"{size[key]:,.1f}" for key in ("reads_per_step", "writes_per_step")),
        format_size(size["ssd_bytes_per_day"]),
    ]


def _plot(path: str, sizes: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((9, 3.5), layout="constrained")
    mebibytes = [size["cache_bytes"] / MIB for size in sizes]
    panels = {
        "hit rate": {"hit_rate": "of lookups", "distinct_hit_rate": "of a batch's distinct ids"},
        "rows a step": {"reads_per_step": "read", "writes_per_step": "written"},
    }
    for plot, (unit, lines) in zip(figure.subplots(1, 2), panels.items(), strict=True):
        for key, label in lines.items():
            plot.plot(mebibytes, [size[key] for size in sizes], marker="o", label=label)
        plot.set(xscale="log", xlabel="cache, MiB", ylabel=unit)
        plot.grid(alpha=0.3)
        plot.legend()
    try:
        figure.savefig(path)
    except ValueError as error:
        raise InvalidValueError(f"--plot {path}: {error}") from None
