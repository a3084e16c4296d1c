from tests.support.processes import run_python


def test_a_trillion_row_table_starts_at_once_and_memory_stays_flat(path):
    code = """
        import json, sys, torch, ssdtable
        from ssdtable.optim import RowwiseAdagrad
        from tests.support.processes import memory_mib
        bag = ssdtable.EmbeddingBag(
            10**12, 128, path=sys.argv[1], cache="2MiB", io_memory="16MiB",
            optimizer=RowwiseAdagrad(lr=0.1),
        )
        bag(torch.tensor([[0, 10**12 - 1]])).sum().backward()
        bag.optimizer.step()
        bag.optimizer.zero_grad()
        first = [bag.stats().rows_computed, "torch._dynamo" in sys.modules]

        memory = []
        batches = (torch.randint(10**12, (16, 4)) for _ in range(4000))
        for step, ids in enumerate(bag.lookahead(batches)):
            loss = bag(ids).square().sum()
            loss.backward()
            bag.optimizer.step()
            bag.optimizer.zero_grad()
            memory.append(memory_mib())
        for _ in range(2000):
            with torch.no_grad():
                bag(torch.randint(10**12, (16, 4)))
            memory.append(memory_mib())
        bag.close(commit=False)
        print(json.dumps([first, max(memory[2000:]) - max(memory[:2000])]))
    """
    first, growth_mib = run_python(code, path)
    # No work for other rows, and none of the second or more that torch's compiler takes to import.
    assert first == [2, False]
    assert growth_mib < 12  # those steps wrote 60 MiB of new rows


def test_kept_losses_keep_no_rows_or_plans():
    code = """
        import torch, ssdtable
        from tests.support.processes import allocated_mib
        bag = ssdtable.EmbeddingBag(1000, 4, optimizer=ssdtable.optim.SGD(), fused=True)
        losses = []
        for step in range(300):
            if step == 50:
                before = allocated_mib()
            losses.append(bag(torch.randint(1000, (20_000, 2))).sum())
            losses[-1].backward()
        print(allocated_mib() - before)
    """
    assert run_python(code) < 3  # their plans would take 150 MiB
