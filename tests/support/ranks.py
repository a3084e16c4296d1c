"""Running a function on every rank of a gloo group of real processes."""

import multiprocessing
import os
import pickle
import sys
import tempfile
import traceback
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from unittest import mock

# On gloo, each rank is forked from a server that has imported the slow packages. CUDA does not
# survive that.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["torch", "torch._dynamo", "torchrec.distributed", "pytest"])


def _run(rank, size, folder, backend, function, arguments):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    if backend == "nccl":
        torch.cuda.set_device(rank)
    dist.init_process_group(
        backend, f"file://{folder}/group", timedelta(seconds=60), world_size=size, rank=rank
    )
    try:
        result = function(*arguments)
    except BaseException:
        result = RuntimeError(f"on rank {rank}: {traceback.format_exc()}")
    Path(folder, str(rank)).write_bytes(pickle.dumps(result))
    sys.stdout.flush()
    os._exit(0)


@contextmanager
def without_a_group():
    """Hides the group, for what a trainer does before it has made one."""
    with mock.patch("torch.distributed.is_initialized", return_value=False):
        yield


def on_ranks(size, function, *arguments, backend="gloo", check=True):
    """Each rank's result. Without `check`, that may be its error, or "killed"."""
    context = _context if backend == "gloo" else multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        processes = [
            context.Process(target=_run, args=(rank, size, folder, backend, function, arguments))
            for rank in range(size)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(240)
                assert process.exitcode is not None, "a rank hangs"
        finally:
            for process in filter(context.Process.is_alive, processes):
                process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        results = [pickle.loads(file.read_bytes()) if file.exists() else "killed" for file in files]
    failures = [str(each) for each in results if isinstance(each, Exception) or each == "killed"]
    assert not (check and failures), "\n".join(failures)
    return results
