import gc
import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import conversion_mapping
from transformers.core_model_loading import Transpose, WeightConverter

import ssdtable
from ssdtable import errors
from ssdtable.optim import SGD
from ssdtable.transformers import from_pretrained
from tests.support import language_models as models
from tests.support.language_models import TABLES, contents, logits, opened, same, stock

GEMMA, QWEN = TABLES["gemma4"], TABLES["qwen4_exp"]
INDEX = "model.safetensors.index.json"


def file_of(folder, table):
    """Returns the last of the files that hold the table."""
    weight_map = json.loads((folder / INDEX).read_text())["weight_map"]
    return folder / max(file for key, file in weight_map.items() if key.startswith(table))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_logits_and_generation_have_the_bits_of_stock(kind, dtype, saved, path):
    with torch.random.fork_rng([]):
        theirs, state = stock(kind, saved(kind, dtype)), torch.get_rng_state()
    ours, info = opened(saved(kind, dtype), path, output_loading_info=True)
    assert torch.equal(torch.get_rng_state(), state)
    assert type(ours) is type(theirs)
    assert not any(info.values())
    assert models.table_of(ours).padding_idx == theirs.get_submodule(TABLES[kind]).padding_idx
    assert ours.generation_config == theirs.generation_config
    assert ours.config.to_dict() == theirs.config.to_dict()
    assert same(logits(ours), logits(theirs))
    options = {"min_new_tokens": 4, "max_new_tokens": 4, "output_logits": True}
    first, second = (
        model.generate(models.tokens(), return_dict_in_generate=True, **options)
        for model in (ours, theirs)
    )
    assert torch.equal(first.sequences, second.sequences)
    assert same(torch.stack(first.logits), torch.stack(second.logits))
    with ssdtable.store_of(ours) as store:
        assert list(store.tables) == [TABLES[kind]]
        assert store.tables[TABLES[kind]].dtype == str(dtype).removeprefix("torch.")
        assert not list(store.scan(TABLES[kind]))


@pytest.mark.parametrize(
    ("was", "dtype"), [(torch.float32, torch.bfloat16), (torch.bfloat16, torch.float32)], ids=str
)
def test_a_table_is_cast_as_stock_casts_it(was, dtype, saved, path):
    ours = opened(saved("gemma4", was), path, dtype=dtype)
    assert same(logits(ours), logits(stock("gemma4", saved("gemma4", was), dtype=dtype)))


def test_a_file_larger_than_memory_opens_and_is_never_loaded(tmp_path, path):
    """The table is a hole of a terabyte in a file that has the other weights too."""
    folder = models.checkpoint(tmp_path / "model", "gemma4", max_shard_size="1GB")
    expected, rows = stock("gemma4", folder), 2**32
    weights = load_file(file := folder / "model.safetensors")
    table = weights.pop(f"{GEMMA}.weight")
    save_file(weights, file)
    data = file.read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    span = [len(data) - end, len(data) - end + rows * table[0].nbytes]
    entry = {"dtype": "F32", "shape": [rows, table.shape[1]], "data_offsets": span}
    header = json.dumps(json.loads(data[8:end]) | {f"{GEMMA}.weight": entry}).encode()
    with file.open("wb") as out:
        out.write(len(header).to_bytes(8, "little") + header + data[end:] + table.numpy().tobytes())
        out.truncate(8 + len(header) + span[1])
    ours = from_pretrained(folder, path, vocab_size_per_layer_input=rows, device_map="auto")
    assert models.table_of(ours).weight.shape == (rows, table.shape[1])
    assert same(logits(ours.cpu()), logits(expected))
    file.unlink()


def test_it_goes_on_from_the_store_and_after_the_checkpoint_has_moved(kind, saved, tmp_path, path):
    folder = shutil.copytree(saved(kind), tmp_path / "model")
    before = contents(folder)
    model = opened(folder, path, optimizer=SGD(lr=1))
    models.take_a_step(model)
    trained = logits(model)
    assert not same(trained, logits(stock(kind, folder)))
    ssdtable.store_of(model).close()
    assert contents(folder) == before
    assert same(logits(opened(folder.rename(tmp_path / "moved"), path)), trained)


def test_trained_rows_that_the_model_would_not_use_are_a_warning(saved, path):
    model = opened(saved("qwen4_exp"), path, optimizer=SGD())
    models.take_a_step(model)
    ssdtable.store_of(model).close()
    with pytest.warns(errors.SsdtableWarning, match=f'trained rows for "{QWEN}"'):
        opened(saved("qwen4_exp"), path, model_class=transformers.AutoModel)
    with (
        pytest.warns(errors.SsdtableWarning, match="found no table"),
        pytest.warns(errors.SsdtableWarning, match=f'trained rows for "{QWEN}"'),
    ):
        from_pretrained(saved("qwen4_exp"), path)


def test_a_folder_of_adapters_opens_with_its_base(saved, tmp_path, path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(stock("gemma4", saved("gemma4")), config).save_pretrained(tmp_path / "a")
    ours = opened(tmp_path / "a", path)
    assert list(ssdtable.store_of(ours).tables) == [GEMMA]
    assert same(logits(ours), logits(stock("gemma4", tmp_path / "a")))
    assert not same(logits(ours), logits(stock("gemma4", saved("gemma4"))))


def test_deleting_the_model_frees_its_store_at_once(saved, path):
    gc.disable()
    try:
        model = opened(saved("gemma4"), path, optimizer=SGD())
        del model
        ssdtable.Store.open(path).close()
    finally:
        gc.enable()


@pytest.mark.parametrize("damage", ["cut", "swapped", "missing", "of another shard"])
def test_a_bad_file_is_named_and_the_store_is_unchanged(kind, damage, saved, tmp_path, path):
    folder = shutil.copytree(saved(kind), tmp_path / "model")
    model = opened(folder, path, optimizer=SGD(lr=1))
    models.take_a_step(model)
    trained = logits(model)
    ssdtable.store_of(model).close()
    file = file_of(folder, TABLES[kind])
    good, before = file.read_bytes(), contents(path)
    file.unlink()
    if damage == "cut":
        file.write_bytes(good[:-1])
    elif damage == "swapped":
        shutil.copy(models.checkpoint(tmp_path / "other", kind, seed=1) / file.name, file)
    elif damage == "of another shard":
        shutil.copy(min(folder.glob("*.safetensors")), file)
    with pytest.raises(errors.Error, match=file.name):
        opened(folder, path, optimizer=SGD(lr=1))
    assert contents(path) == before
    if damage != "swapped":
        with pytest.raises(errors.BadFileError, match=file.name):
            opened(folder, tmp_path / "new")
        assert not (tmp_path / "new").exists()
    file.write_bytes(good)
    assert same(logits(opened(folder, path)), trained)


def test_a_tied_table_stays_in_memory_with_the_reason(saved, path):
    with pytest.warns(errors.SsdtableWarning, match=r'"model.embed_tokens".*tied to "lm_head'):
        ours = opened(saved("gemma4"), path, min_bytes=0)
    assert list(ssdtable.store_of(ours).tables) == [GEMMA]
    assert ours.lm_head.weight is ours.model.embed_tokens.weight
    assert same(logits(ours), logits(stock("gemma4", saved("gemma4"))))


def test_with_no_large_table_the_model_is_stock_and_there_is_no_store(saved, path):
    with pytest.warns(errors.SsdtableWarning, match=f"no table.*min_bytes is 1.*{GEMMA}"):
        ours = from_pretrained(saved("gemma4"), path)
    assert type(ours.model.embed_tokens_per_layer.weight) is torch.nn.Parameter
    assert not path.exists()


def test_the_models_dtype_is_not_that_of_an_anchor(saved, path):
    folder = saved("qwen4_exp", torch.bfloat16)
    ours = opened(folder, path, min_bytes=0, optimizer=SGD())
    assert list(ssdtable.store_of(ours).tables) == ["model.embed_tokens", QWEN]
    assert ours.dtype == ours.model.dtype == torch.bfloat16
    assert same(logits(ours), logits(stock("qwen4_exp", folder)))


def test_exclude_keeps_a_table_in_memory(saved, path):
    ours = opened(saved("qwen4_exp"), path, min_bytes=0, exclude=[QWEN])
    assert list(ssdtable.store_of(ours).tables) == ["model.embed_tokens"]
    assert same(logits(ours), logits(stock("qwen4_exp", saved("qwen4_exp"))))


@pytest.mark.parametrize("name", ["AutoModel", "Qwen4ExpTextModel"])
def test_another_class_takes_the_keys_without_their_prefix(name, saved, path):
    chosen, folder = getattr(transformers, name), saved("qwen4_exp")
    ours, theirs = opened(folder, path, model_class=chosen), chosen.from_pretrained(folder)
    assert type(ours) is type(theirs)
    assert list(ssdtable.store_of(ours).tables) == [QWEN.removeprefix("model.")]
    assert same(ours(models.tokens()).last_hidden_state, theirs(models.tokens()).last_hidden_state)


def test_other_keywords_go_to_transformers_or_to_the_tables(tmp_path, path):
    model, folder = models.random_model("gemma4"), tmp_path / "repository"
    state = {key.replace("tokens_per_layer", "old"): t for key, t in model.state_dict().items()}
    del state["lm_head.weight"]
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder / "inner")
    save_file(state, folder / "inner/model.small.safetensors")
    ours = opened(
        folder,
        path,
        subfolder="inner",
        variant="small",
        key_mapping={"embed_old": "embed_tokens_per_layer"},
        use_cache=False,
        engine="rocksdict",
    )
    assert (ours.config.use_cache, ssdtable.store_of(ours).engine) == (False, "rocksdict")
    assert same(logits(ours), logits(model))


def test_a_name_on_the_hub_is_found_in_its_cache(saved, tmp_path, path):
    repository, commit = tmp_path / "models--some--name", "0" * 40
    blobs = shutil.copytree(saved("qwen4_exp"), repository / "blobs")
    (snapshot := repository / "snapshots" / commit).mkdir(parents=True)
    for number, file in enumerate(sorted(blobs.iterdir())):
        (snapshot / file.name).symlink_to(file.rename(blobs / f"{number:064x}"))
    ours = opened("some/name", path, cache_dir=tmp_path, revision=commit, local_files_only=True)
    assert same(logits(ours), logits(stock("qwen4_exp", saved("qwen4_exp"))))


def test_a_table_that_transformers_rearranges_is_refused(saved, path, monkeypatch):
    rule = WeightConverter(*["embed_tokens_per_layer.weight"] * 2, [Transpose(0, 1)])
    rules = {"gemma4_text": [rule], "legacy": []}
    folder = saved("gemma4")  # other tests share it, so it must not be saved under this rule
    monkeypatch.setattr(conversion_mapping, "get_checkpoint_conversion_mapping", rules.get)
    with pytest.raises(errors.UnsupportedError, match=rf'Transpose.*exclude=\["{GEMMA}"\]'):
        opened(folder, path)


def test_a_checkpoint_of_pickles_is_refused(tmp_path, path):
    model = models.random_model("gemma4")
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(errors.InvalidValueError, match=r"architectures=None.*model_class="):
        opened(tmp_path, path)
    with pytest.raises(errors.UnsupportedError, match=r"only from safetensors.*pytorch_model\.bin"):
        opened(tmp_path, path, model_class=type(model))


def test_a_device_map_may_offload_other_layers_but_not_the_table(saved, tmp_path, path):
    folder = saved("gemma4")
    theirs = stock("gemma4", folder)
    places = {f"model.{name}": "cpu" for name, _ in theirs.model.named_children()}
    places |= {"lm_head": "cpu", "model.layers": "disk"}
    with pytest.raises(errors.UnsupportedError, match="device_map offloads it"):
        opened(folder, path, device_map=places | {GEMMA: "disk"}, offload_folder=tmp_path / "a")
    ours = opened(folder, path, device_map=places, offload_folder=tmp_path / "b")
    assert same(logits(ours), logits(theirs))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"exclude": ["model.embed"]}, 'exclude names "model.embed"'),
        ({"model_class": "AutoModel"}, "model_class must be"),
        ({"optimizer": "adam"}, "optimizer must be"),
        ({"min_bytes": "lots"}, "min_bytes"),
        ({"vocab_size_per_layer_input": 97}, "97 rows.*have 96"),
        ({"hidden_size_per_layer_input": 40}, r"shape \(96, 64\).*80 values"),
    ],
)
def test_bad_arguments_make_no_store(keywords, message, saved, path):
    with pytest.raises(errors.Error, match=message):
        opened(saved("gemma4"), path, **keywords)
    assert not path.exists()
