"""Measurements that need a process of their own, for its peak memory."""

import multiprocessing
import re
import shutil
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

from ssdtable import Store, formats


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    with new_process() as process:
        return process.submit(function, *arguments).result()


def _field(file: str, name: str) -> int:
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[0])


def peak_memory_mib() -> float:
    return _field("status", "VmHWM") / 1024


def bytes_written() -> int:
    """By this process, to storage."""
    return _field("io", "write_bytes")


def seconds_to_load(path: Path, file: Path) -> float:
    """It is here so that its process imports no torch."""
    with Store.create(path) as store:
        start = time.perf_counter()
        formats.load(store, "t", file)
        elapsed = time.perf_counter() - start
    shutil.rmtree(path)
    return elapsed
