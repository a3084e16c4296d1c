import json
import subprocess

from tests.support.processes import ROOT, command

CODE = """
    import json, os, sys, torch, ssdtable
    from pathlib import Path
    from tests.support.processes import memory_mib
    path, engine, steps = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    torch.set_num_threads(1)
    bag = ssdtable.EmbeddingBag(
        2000, 16, path=path, engine=engine, cache="64kB", io_memory="8MiB", keep_snapshots=2,
        optimizer=ssdtable.optim.Adagrad(), fused=True,
    )
    samples = []
    for step in range(1, steps + 1):
        bag(torch.randint(2000, (4, 4))).sum().backward()
        if step % 50 == 0:
            bag.state_dict() if step % 200 == 0 else bag.commit()
            files = {f.stat().st_ino: f.stat().st_size for f in path.glob("[cs]*/*/*/*")}
            samples.append([memory_mib(), len(os.listdir("/proc/self/fd")), sum(files.values())])
    bag.close()
    halves = samples[: len(samples) // 2], samples[len(samples) // 2 :]
    print(json.dumps([[max(column) for column in zip(*half)] for half in halves]))
"""


def test_memory_descriptors_and_disk_stay_flat(path, engine, stress):
    steps = 100_000 if stress else 3000
    output = subprocess.check_output(command(CODE, path, engine, steps), cwd=ROOT)
    (memory, descriptors, disk), later = json.loads(output)
    print(f"\n{engine}: peak [MiB, descriptors, bytes] {[memory, descriptors, disk]}, then {later}")
    assert later[0] < memory + 4
    assert later[1] <= descriptors + 4
    assert later[2] < 1.3 * disk
