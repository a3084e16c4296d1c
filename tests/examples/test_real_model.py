"""On sentence-transformers/all-MiniLM-L6-v2 (Apache-2.0), from the Hugging Face hub."""

import copy
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import ssdtable
from ssdtable.cli import main
from ssdtable.optim import SGD
from tests.support.stores import same_bits

transformers = pytest.importorskip("transformers")
hub = pytest.importorskip("huggingface_hub")

WORDS = "embeddings.word_embeddings.weight"
SENTENCES = [
    "Rows live on the disk.",
    "Hot rows are kept in a small cache, near the model.",
    "Why?",
]


@pytest.fixture(scope="module")
def folder():
    files = ["model.safetensors", "config.json", "tokenizer.json", "tokenizer_config.json"]
    try:
        found = [hub.hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", f) for f in files]
    except hub.errors.LocalEntryNotFoundError:
        pytest.skip("the Hugging Face hub cannot be reached")
    return Path(found[0]).parent


def test_word_embeddings_load_and_export_bit_for_bit(folder, path, tmp_path):
    file, out = folder / "model.safetensors", tmp_path / "out.safetensors"
    assert main(["load", str(path), str(file), "--table", "w", "--tensor", WORDS]) == 0
    assert main(["export", str(path), str(out), "--table", "w"]) == 0
    assert same_bits(load_file(out)["w"], load_file(file)[WORDS])


def test_offloaded_it_gives_the_same_outputs_and_losses(folder, path):
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        SENTENCES, padding=True, return_tensors="pt"
    )
    theirs = transformers.AutoModel.from_pretrained(folder)
    table_optimizer = SGD(lr=0.05)
    ours = ssdtable.offload(copy.deepcopy(theirs), path, cache="1MiB", optimizer=table_optimizer)
    assert isinstance(ours.embeddings.word_embeddings, ssdtable.Embedding)
    assert torch.equal(ours(**batch).last_hidden_state, theirs(**batch).last_hidden_state)

    def losses(model, *optimizers):
        torch.manual_seed(0)
        model.train()
        for _ in range(4):
            vectors = model(**batch).last_hidden_state.mean(1)
            loss = (vectors[0] - vectors[1]).square().mean() - vectors[0] @ vectors[2] / 100
            loss.backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            yield loss.item()

    expected = list(losses(theirs, torch.optim.SGD(theirs.parameters(), 0.05)))
    dense = torch.optim.SGD(ssdtable.dense_parameters(ours), 0.05)
    assert list(losses(ours, dense, table_optimizer)) == pytest.approx(expected, abs=1e-5)
    ids = batch.input_ids.unique()
    trained = theirs.embeddings.word_embeddings.weight[ids]
    torch.testing.assert_close(ours.embeddings.word_embeddings.read(ids), trained)
    assert not torch.allclose(
        trained, load_file(folder / "model.safetensors")[WORDS][ids], atol=1e-4
    )
    ssdtable.store_of(ours).close()
