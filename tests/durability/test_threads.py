from concurrent.futures import ThreadPoolExecutor

import torch

import ssdtable


def test_threads_read_one_module_while_it_is_rewritten_and_committed(path, engine):
    """Row i holds (i, version). Each call must see its own rows, all of one version."""
    ids = torch.arange(3000)

    def rows(version):
        return torch.stack([ids, torch.full_like(ids, version)], 1).float()

    def read(seed):
        batches = torch.randint(3000, (40, 150), generator=torch.Generator().manual_seed(seed))
        for batch in module.lookahead(batches, depth=3):
            found = module(batch) if seed else module.read(batch)
            assert torch.equal(found[:, 0], batch.float())
            assert len(found[:, 1].unique()) == 1

    options = {"path": path, "engine": engine, "cache": "16kB"}
    with ssdtable.Embedding.from_pretrained(rows(0), **options) as module:
        with ThreadPoolExecutor(4) as pool:
            readers = [pool.submit(read, seed) for seed in range(4)]
            for version in range(1, 8):
                module.write(ids, rows(version))
                module.commit()
        for reader in readers:
            reader.result()
        assert module.stats().lookups == 3 * 40 * 150
