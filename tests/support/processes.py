"""Running code in a process of its own."""

import ctypes
import json
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]


def command(code, *arguments):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]


def run(arguments, check=True, **options):
    done = subprocess.run(
        arguments, cwd=ROOT, capture_output=True, text=True, timeout=240, **options
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def run_python(code, *arguments):
    """Returns the last line of its output, as JSON."""
    return json.loads(run(command(code, *arguments)).stdout.splitlines()[-1])


def allocated_mib():
    """What malloc has handed out. Unlike resident memory, it leaves out the heap's holes."""
    mallinfo = ctypes.CDLL(None).mallinfo2
    fields = [("counts", ctypes.c_size_t * 10)]
    mallinfo.restype = type("Info", (ctypes.Structure,), {"_fields_": fields})
    counts = mallinfo().counts
    return (counts[4] + counts[7]) / 2**20  # mapped, and on the heap


def memory_mib(field="VmRSS"):
    """This process's resident memory, or with "VmHWM" its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024
