import copy
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import ssdtable
from ssdtable import errors
from ssdtable.optim import SGD
from ssdtable.transformers import save_pretrained, shards
from tests.support import language_models as models
from tests.support.language_models import TABLES, contents, logits, opened, same, stock

INDEX = "model.safetensors.index.json"


def tensors(folder):
    return {k: t for file in folder.glob("*.safetensors") for k, t in load_file(file).items()}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_an_untrained_model_is_saved_as_stock_saved_it(kind, dtype, saved, tmp_path, monkeypatch):
    monkeypatch.setattr(shards, "CHUNK_BYTES", 1000)
    source, folder = saved(kind, dtype), tmp_path / "out"
    model = opened(source, tmp_path / "store", optimizer=SGD())
    save_pretrained(model, folder, max_shard_size="12KB")
    ours, theirs = tensors(folder), tensors(source)
    assert ours.keys() == theirs.keys()
    assert all(same(ours[key], theirs[key]) for key in ours)
    for name in ("config.json", "generation_config.json"):
        assert (folder / name).read_text() == (source / name).read_text()
    index, expected = (json.loads((each / INDEX).read_text()) for each in (folder, source))
    assert index["metadata"] == expected["metadata"]
    assert {*index["weight_map"].values(), INDEX, "config.json", "generation_config.json"} == {
        file.name for file in folder.iterdir()
    }
    assert all(len(load_file(f)) == 1 or sum(t.nbytes for t in load_file(f).values()) <= 12_000
               for f in folder.glob("*.safetensors"))  # fmt: skip
    assert ssdtable.store_of(model).snapshots == []


@pytest.mark.parametrize("keywords", [{}, {"variant": "new", "save_original_format": False}])
def test_a_trained_model_replaces_a_checkpoint_and_loads_in_stock(kind, keywords, saved, tmp_path):
    folder, variant = tmp_path / "out", keywords.get("variant")
    models.random_model(kind, seed=1).save_pretrained(folder, variant=variant)
    model = opened(saved(kind), tmp_path / "store", optimizer=SGD(lr=1))
    untrained = logits(model)
    models.take_a_step(model)
    save_pretrained(model, folder, **keywords)
    assert same(logits(stock(kind, folder, variant=variant)), logits(model))
    assert not same(logits(model), untrained)
    is_split = kind == "qwen4_exp" and not keywords
    assert (f"{TABLES[kind]}.weight" in tensors(folder)) != is_split
    ssdtable.store_of(model).close()


def test_a_lightly_trained_copy_is_not_taken_for_the_original(tmp_path, path):
    """The row that changes lies between the blocks that the store samples."""
    model = models.random_model("gemma4", vocab_size_per_layer_input=2**14)
    ssdtable.offload(model, tmp_path / "first", min_bytes=models.MIN_BYTES, optimizer=None)
    save_pretrained(model, tmp_path / "original")
    model = opened(tmp_path / "original", path)
    with ssdtable.store_of(model):
        models.table_of(model).write([40], torch.ones(1, 64))
        save_pretrained(model, tmp_path / "tuned")
    with pytest.raises(errors.InitFileError, match=r"tuned/.* has other contents"):
        opened(tmp_path / "tuned", path)


def test_a_model_that_was_offloaded_and_cast_is_saved_too(tmp_path, path):
    model = ssdtable.offload(models.random_model("qwen4_exp"), path, optimizer=SGD())
    save_pretrained(model.to(torch.bfloat16), tmp_path / "ours")
    models.random_model("qwen4_exp", torch.bfloat16).save_pretrained(tmp_path / "theirs")
    ours, theirs = tensors(tmp_path / "ours"), tensors(tmp_path / "theirs")
    assert ours.keys() == theirs.keys()
    assert all(same(ours[key], theirs[key]) for key in ours)


def test_a_save_that_fails_leaves_the_folder_as_it_was(saved, tmp_path, path, monkeypatch):
    folder = models.checkpoint(tmp_path / "out", "gemma4", seed=1)
    model, before = opened(saved("gemma4"), path), contents(folder)

    def fail(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(shards.transfers, "read_block", fail)
    with pytest.raises(errors.StorageError, match="No space"):
        save_pretrained(model, folder)
    assert contents(folder) == before
    assert f"{TABLES['gemma4']}.snapshot" in model.state_dict()


def test_neither_save_replaces_the_files_that_a_table_is_read_from(saved, tmp_path, path):
    folder = shutil.copytree(saved("gemma4"), tmp_path / "model")
    (link := tmp_path / "link").symlink_to(folder)
    model, before = opened(folder, path), contents(folder)
    with pytest.raises(errors.InvalidValueError, match=r"is read from.*another folder"):
        save_pretrained(model, link)
    with pytest.raises(errors.InvalidValueError, match=r"is read from.*another folder"):
        model.save_pretrained(folder)
    assert contents(folder) == before


def test_the_models_own_save_warns_and_names_ours(tmp_path, path):
    model = models.random_model("qwen4_exp")
    ssdtable.offload(model, path, min_bytes=models.MIN_BYTES, optimizer=None)
    for each in (model, model.model):
        with pytest.warns(errors.SsdtableWarning, match=r"ssdtable\.transformers\.save_pretrained"):
            each.save_pretrained(tmp_path / "out")
    with pytest.raises(errors.BadFileError, match=r"no tensor for.*resume_from_checkpoint="):
        opened(tmp_path / "out", tmp_path / "other")


def test_a_copy_of_a_read_only_model_saves_itself(saved, tmp_path, path):
    ssdtable.store_of(opened(saved("gemma4"), path)).close()
    model = opened(saved("gemma4"), path, read_only=True)
    other = copy.deepcopy(model)
    other.config.use_cache = False
    assert same(logits(other), logits(model))
    with pytest.warns(errors.SsdtableWarning, match="leaves out the rows"):
        other.save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["use_cache"] is False


def test_adapters_are_merged_first_and_warn_if_saved_without_a_trained_table(saved, tmp_path):
    peft = pytest.importorskip("peft")
    frozen, trained = (
        peft.get_peft_model(
            opened(saved("gemma4"), tmp_path / f"store-{bool(optimizer)}", optimizer=optimizer),
            peft.LoraConfig(r=2, target_modules=["q_proj"]),
        )
        for optimizer in (None, SGD())
    )
    frozen.save_pretrained(tmp_path / "frozen")
    with pytest.warns(errors.SsdtableWarning, match=r"adapters alone.*store-True"):
        trained.save_pretrained(tmp_path / "trained")
    with pytest.raises(errors.InvalidTypeError, match="merge_and_unload"):
        save_pretrained(trained, tmp_path / "out")
