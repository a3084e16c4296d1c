"""Fuzzes the readers of delimited text, word2vec and the vecs formats, under a cap on memory.

`python -m tests.fuzz.parsers word2vec -max_total_time=600` mutates small files. Each must give
rows or a `BadFileError`. A mutant with a new outcome is kept, and is mutated in its turn. The
input at fault stays in the folder that is printed first.
"""

import argparse
import faulthandler
import random
import re
import resource
import shutil
import tempfile
import time
import warnings
from itertools import count
from pathlib import Path

import numpy as np

from ssdtable import formats
from ssdtable.bench.traces import Wanted, read_trace
from ssdtable.errors import BadFileError, SsdtableWarning
from tests.support.mutations import mutated

MEMORY_BYTES = 2**30
HANG_SECONDS = 120
MOST_KEPT = 2000

ROWS = np.random.default_rng(0).normal(size=(6, 3)).astype("f4")


def table(header, line):
    return (header + "".join(line.format(*row, n=7 * n) for n, row in enumerate(ROWS))).encode()


def binary(end):
    return b"6 3\n" + b"".join(b"w\xe9%d %b%b" % (n, r.tobytes(), end) for n, r in enumerate(ROWS))


def prefixed(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


SEEDS = {
    "text": [
        ("a.csv", table("id,a,b,c\n", "{n},{},{},{}\n")),
        ("a.csv", table("", "{},{},{}\r\n")),
        ("a.csv", table(",item,0,1,2\n", "{n},1{n},{},{},{}\n")),
        ("a.csv", table("sep=,\nReport,\nname,v\n", 'w{n},"[{}, {}, {}]"\n')),
        ("a.csv", table("word;count;v\n", "w{n};{n};{}|{}|{}\n")),
        ("a.csv", table("id;a;b;c\n", "{n};{};{};{}\n").replace(b".", b",")),
        ("a.csv", table('"V1" "V2" "V3"\n', '"w{n}" {} {} {}\n')),
        ("a.tsv", table("", "{n}\t{} {} {}\n")),
        ("a.tsv", table("user\thistory\n", "u{n}\tN{n} N4\n")),
        ("a.csv", table("", "{n}::1{n}::{}\n")),
    ],
    "word2vec": [
        ("a.vec", table("6 3\n", "w{n} {} {} {}\n")),
        ("a.txt", table("", "new w{n} {} {} {} \r\n")),
        ("a.txt", table("", "{n}\t{}\t{}\t{}\r").replace(b".", b",")),
        ("a.txt", table("", "{:e} {:e} {:e}\n")),
        ("a.bin", binary(b"\n")),
        ("a.bin", binary(b"")),
    ],
    "vecs": [
        ("a.fvecs", prefixed(ROWS)),
        ("a.bvecs", prefixed(ROWS.view("u1"))),
        ("a.fbin", np.array(ROWS.shape, "u4").tobytes() + ROWS.tobytes()),
    ],
}
OPTIONS = {
    ".csv": [{"header": True}, {"header": False}, {"string_ids": True}, {"id_column": "1"}],
    ".tsv": [{"id_column": "none"}, {"vector_column": "1"}, {"vector_column": "0:1"}],
    ".txt": [{"id_column": "0"}, {"id_column": "none"}, {"format": "glove"}],
}


def load(file, options):
    chunks = list(formats.read(file, **options))
    assert all(len(ids) == len(rows) for ids, rows in chunks)
    assert len({rows.shape[1] for _, rows in chunks}) == 1
    return f"{type(chunks[0][0]).__name__} {min(chunks[0][1].shape[1], 5) * '.'}"


def plan(file, options):
    trace = read_trace(file, Wanted(1000, header=options.get("header")))
    assert len({len(column.offsets) for column in trace.columns}) == 1
    return "." * min(len(trace.columns), 5) + "+" * bool(trace.bags)


def outcome(read, file, options):
    """Returns what happened, without the numbers and quotations that differ every time."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        warnings.simplefilter("always", SsdtableWarning)
        try:
            said = read(file, options)
        except BadFileError as error:
            said = str(error)
    said += "".join(str(each.message) for each in caught)
    assert said.isprintable(), said
    # The parsers are ours, so an exception that one of them did not mean to raise is a fault.
    assert "of another format" not in said, said
    return re.sub(r'\d+|".*"|\'.*\'|(are|from) .*', "", said)[:200]


def fuzz(name, folder, seed, runs, seconds):
    rng, kept, seen = random.Random(f"{name}{seed}"), list(SEEDS[name]), set()
    start, processor = time.monotonic(), time.process_time()
    for run in count():
        if run >= runs or time.monotonic() - start >= seconds:
            break
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        file_name, data = rng.choice(rng.choice([kept, SEEDS[name]]))
        (file := folder / file_name).write_bytes(data := mutated(data, rng))
        options = rng.choice(rng.choice([[{}], OPTIONS.get(file.suffix, [{}])]))
        for read in (load, plan) if name == "text" else (load,):
            try:
                result = outcome(read, file, options)
            except BaseException:
                print(f"Run {run} failed in {read.__name__} of {file}, with {options}.")
                raise
            if result not in seen and len(kept) < MOST_KEPT:
                seen.add(result)
                kept += [(file_name, data)] if len(data) < 4096 else []
    faulthandler.cancel_dump_traceback_later()
    used, peak = time.process_time() - processor, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"{name}: {run:,} runs in {time.monotonic() - start:.0f} s and {used:.0f} s of CPU, "
        f"with {len(seen)} outcomes and a peak of {peak // 1024} MiB",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("parsers", nargs="+", choices=SEEDS)
    parser.add_argument("-seed", type=int, default=random.randrange(10**9))
    parser.add_argument("-runs", type=int, default=2**62, help="for each parser")
    parser.add_argument("-max_total_time", type=float, default=600, help="seconds for each")
    arguments = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="ssdtable-fuzz-"))
    print(f"Fuzzing in {folder}, with -seed={arguments.seed}", flush=True)
    faulthandler.enable()
    # The cap comes on top of what the libraries reserve, which grows with the number of cores.
    reserved = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    resource.setrlimit(resource.RLIMIT_DATA, (reserved + MEMORY_BYTES,) * 2)
    for name in arguments.parsers:
        fuzz(name, folder, arguments.seed, arguments.runs, arguments.max_total_time)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
