"""The plugin with the directory on the device."""

import pytest
import torch

from ssdtable import torchrec as plugin
from ssdtable.errors import InvalidValueError
from tests.support import recommender as r


def train_with_each(folder):
    results = []
    for directory in ("host", "device"):
        model = r.sharded(r.Model(), folder / directory, "row_wise", directory=directory)
        pipeline = plugin.TrainPipeline(model, r.dense_optimizer(model), r.device())
        batches = map(r.own_batch, range(40))
        results.append(([pipeline.progress(batches) for _ in range(40)], r.whole_tables(model)))
        stats = plugin.stats(model)
        assert {each.directory for each in stats} == {directory}
        assert any(each.rows_written for each in stats)
        assert sum(each.cache_budget_bytes for each in stats) <= r.CACHE
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_both_directories_give_the_same_bits(ranks, tmp_path):
    ranks(2, train_with_each, tmp_path)


def test_an_unknown_directory_is_refused(path):
    with pytest.raises(InvalidValueError, match="directory"):
        plugin.sharders(path, directory="gpu")
