"""Opening a language model whose table is larger than memory, and decoding with it."""

import itertools
import shutil
from functools import partial

import pytest

from benchmarks.isolated import in_new_process
from benchmarks.page import at_least, memory_bytes
from benchmarks.rounds import Samples, interleave

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

TIMES_MEMORY, IN_RAM_BYTES, TOKENS = 1.2, 2 << 30, 128
OURS, IN_RAM, WITHOUT = "ssdtable", "transformers, table in RAM", "transformers, with a tiny table"


def under(figure, target, unit, digits):
    verdict = "met" if figure < target else "missed"
    return f"**{figure:,.{digits}f} {unit}**; target under {target}: {verdict}"


def test_opening_and_decoding(benchmark, folder, scale, page):
    from benchmarks import language_model as lm

    toy = scale.divisor > 1
    sizes = {OURS: int(TIMES_MEMORY * memory_bytes()), IN_RAM: IN_RAM_BYTES, WITHOUT: 0}
    sizes = {name: size // scale.divisor**2 * 100 if toy else size for name, size in sizes.items()}
    if shutil.disk_usage(folder).free < (needed := sum(sizes.values()) * 1.1):
        pytest.skip(f"needs {needed / 2**30:.0f} GiB of disk")
    dense = lm.dense_model(toy)
    sizes = {name: lm.write_checkpoint(folder / name, dense, n, toy) for name, n in sizes.items()}
    parameters = dense.num_parameters()
    del dense
    figures, seeds = {name: [] for name in sizes}, itertools.count()

    def measure(name):
        """Each run has a new store. A toy run spares the seconds that a new process takes."""
        seed = next(seeds)
        store = folder / f"store-{seed}" if name == OURS else None
        run = partial(lm.open_and_decode, folder / name, store, scale.steps(TOKENS), seed)
        figures[name].append(run() if toy else in_new_process(run))
        return figures[name][-1].tokens_a_second

    interleave(benchmark, scale.rounds, {name: partial(measure, name) for name in sizes})
    results = {
        name: lm.Figures(*map(Samples, zip(*runs, strict=True))) for name, runs in figures.items()
    }
    ours, in_ram, without = results[OURS], results[IN_RAM], results[WITHOUT]
    page.table(
        "language-models",
        (
            f"{parameters / 1e6:.0f}M other parameters",
            *("Table, GiB", "Seconds to open", "Peak MiB when open", "Tokens a second"),
            *("ms a token in the table", "Peak MiB after decoding"),
        ),
        *(
            (
                name,
                f"{sizes[name] / 2**30:.1f}",
                each.seconds_to_open.show(digits=2),
                each.mib_when_open.show(),
                each.tokens_a_second.show(digits=1),
                each.seconds_in_the_table.show(1e-3, 2),
                each.mib_at_the_end.show(),
            )
            for name, each in results.items()
        ),
        (
            "ssdtable against its targets",
            "",
            under(ours.seconds_to_open.median - without.seconds_to_open.median, 2, "s", 2),
            under(ours.mib_when_open.median - without.mib_when_open.median, 300, "MiB", 0),
            at_least(ours.tokens_a_second.median / in_ram.tokens_a_second.median, 0.9),
            "",
            "",
        ),
    )
