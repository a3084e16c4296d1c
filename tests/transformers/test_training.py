import gc
import shutil

import pytest
import torch
import transformers

import ssdtable
from ssdtable import errors
from ssdtable.optim import SGD, Adagrad, combine
from ssdtable.transformers import Trainer, save_pretrained
from tests.support import language_models as models
from tests.support.language_models import TABLES, logits, opened, rows_of, same, stock, table_of

peft = pytest.importorskip("peft")

DATA = [{"input_ids": ids, "labels": ids} for ids in models.tokens(12, 8, seed=1)]
ARGUMENTS = {
    "max_steps": 4,
    "save_steps": 2,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.01,
    "use_cpu": True,
    "report_to": [],
    "disable_tqdm": True,
    "logging_strategy": "no",
}


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """The Trainer collects garbage at each start, which would walk all that is imported."""
    gc.freeze()
    yield
    gc.unfreeze()


def trainer(model, folder, kind=Trainer, keywords=None, **changes):
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | changes)
    return kind(model, arguments, **{"train_dataset": DATA} | (keywords or {}))


def with_lora(model):
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, lora_dropout=0.1, target_modules=["q_proj", "v_proj"])
    return peft.get_peft_model(model, config)


def state_of(model):
    return [rows_of(model), *(each.clone() for each in ssdtable.dense_parameters(model))]


def all_same(first, second):
    return all(same(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("way", ["full", "lora, frozen table", "lora, trained table"])
def test_training_resumes_bit_for_bit_and_saves_for_stock(kind, way, saved, tmp_path, path):
    """The run's second epoch starts at its last step, and the store is ahead when it resumes."""

    source = saved(kind, torch.bfloat16 if kind == "gemma4" else torch.float32)

    def start():
        model = opened(source, path, optimizer=None if "frozen" in way else Adagrad(lr=0.1))
        return model if way == "full" else with_lora(model)

    model, run = start(), tmp_path / "run"
    first = state_of(model)
    trainer(model, run).train()
    expected = state_of(model)
    assert same(first[0], expected[0]) == ("frozen" in way)
    assert not all_same(first[1:], expected[1:])
    ssdtable.store_of(model).close(commit=False)

    model = start()
    assert same(rows_of(model), expected[0])
    shutil.rmtree(run / "checkpoint-4")
    resumed = trainer(model, run)
    resumed.train(resume_from_checkpoint=True)
    assert all_same(state_of(model), expected)

    if way == "full":
        resumed.save_model(tmp_path / "out")
    else:
        save_pretrained(model := model.merge_and_unload(), tmp_path / "out")
    assert same(logits(stock(kind, tmp_path / "out")), logits(model))


def test_the_table_follows_the_schedule_clipping_and_accumulation_of_stock(kind, saved, tmp_path):
    settings = {"optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0.5, "max_steps": 3}
    settings |= {"gradient_accumulation_steps": 2, "save_strategy": "no", "warmup_steps": 1}
    theirs = stock(kind, saved(kind))
    weight = theirs.get_submodule(TABLES[kind]).weight
    first = weight.detach().clone()
    trainer(theirs, tmp_path / "theirs", transformers.Trainer, **settings).train()
    ours = opened(saved(kind), tmp_path / "store", optimizer=SGD(lr=0.5))
    trainer(ours, tmp_path / "ours", **settings).train()
    assert (weight - first).abs().max() > 1e-3
    torch.testing.assert_close(rows_of(ours), weight.detach(), atol=2e-6, rtol=0)


def test_snapshots_go_with_their_checkpoints_and_the_best_is_loaded(saved, tmp_path, path):
    model, run = with_lora(opened(saved("gemma4"), path, optimizer=SGD(lr=1))), tmp_path / "run"
    store, states, kept = ssdtable.store_of(model), {}, []
    store.snapshot("mine")

    class Watch(transformers.TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **_):
            metrics["eval_loss"] = abs(state.global_step - 2)
            states[state.global_step] = state_of(model)

        def on_step_begin(self, args, state, control, **_):
            kept.append([name.rpartition("-")[0] or name for name in store.snapshots])

    keywords = {"eval_dataset": DATA[:1], "callbacks": [Watch()]}
    settings = {"save_steps": 1, "eval_steps": 1, "eval_strategy": "steps", "max_steps": 5}
    settings |= {"save_total_limit": 1, "load_best_model_at_end": True}
    trainer(model, run, keywords=keywords, **settings).train()
    assert kept[-1] == ["mine", "checkpoint-2", "checkpoint-4"]
    assert [name[:12] for name in store.snapshots] == ["mine", "checkpoint-2"]
    assert [folder.name for folder in run.glob("checkpoint-*")] == ["checkpoint-2"]
    assert all_same(state_of(model), states[2])
    assert not same(states[2][0], states[5][0])
    store.close(commit=False)
    assert same(rows_of(opened(saved("gemma4"), path)), states[2][0])


def test_a_checkpoint_that_is_written_again_has_one_snapshot(saved, tmp_path, path):
    model, run = opened(saved("gemma4"), path, optimizer=SGD(lr=1)), tmp_path / "run"
    store = ssdtable.store_of(model)
    trainer(model, run).train()
    second, fourth = store.snapshots
    trainer(model, tmp_path / "other", max_steps=1).train()
    trainer(model, run).train(run / "checkpoint-2")
    assert [name[:12] for name in store.snapshots] == [f"checkpoint-{n}" for n in (2, 1, 4)]
    assert store.snapshots[0] == second
    assert fourth not in store.snapshots


@pytest.mark.filterwarnings("ignore:.*changed a table's anchor")  # transformers' AdamW has it
def test_a_checkpoint_without_the_tables_state_is_an_error(saved, tmp_path, path):
    model, run = with_lora(opened(saved("gemma4"), path, optimizer=SGD(lr=1))), tmp_path / "run"
    trainer(model, run).train()
    store = ssdtable.store_of(model)
    store.delete_snapshot(name := store.snapshots[0])
    with pytest.raises(errors.NotFoundError, match=name):
        trainer(model, run).train(run / "checkpoint-2")
    with pytest.warns(errors.SsdtableWarning, match=r"ssdtable\.transformers\.Trainer"):
        trainer(model, tmp_path / "stock", transformers.Trainer, max_steps=2).train()
    with pytest.raises(errors.NotFoundError, match=r"no ssdtable\.pt in .*checkpoint-2"):
        trainer(model, run).train(tmp_path / "stock/checkpoint-2")


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_a_run_with_a_frozen_table_resumes_without_its_store(adapt, saved, tmp_path, path):
    first, second = (adapt(opened(saved("gemma4"), each)) for each in (None, path))
    for model, checkpoint in ((first, None), (second, tmp_path / "run/checkpoint-2")):
        trainer(model, tmp_path / "run").train(checkpoint)
        assert ssdtable.store_of(model).snapshots == []
    assert all_same(state_of(first), state_of(second))
    with ssdtable.store_of(second):
        table_of(second).write([1], torch.ones(1, 64))
        with pytest.raises(errors.InvalidValueError, match=r"as it was in its files.*new path"):
            trainer(second, tmp_path / "run").train(True)


def test_a_checkpoints_adapters_open_with_its_rows_or_with_a_warning(saved, tmp_path, path):
    """Anchors reorder the modules, so the two tables come in another order when they are frozen."""
    model = with_lora(opened(saved("qwen4_exp"), path, min_bytes=0, optimizer=SGD(lr=1)))
    trainer(model, run := tmp_path / "run", max_steps=2, save_steps=1).train()
    expected = logits(model)
    ssdtable.store_of(model).close()
    with pytest.warns(errors.SsdtableWarning, match="saved with other rows.*leave path out"):
        opened(run / "checkpoint-1", path, min_bytes=0)
    with pytest.raises(errors.InvalidValueError, match=r"has the tables.*min_bytes") as kept:
        opened(run / "checkpoint-2", tmp_path / "new")
    with (
        pytest.warns(errors.SsdtableWarning, match="found no table"),
        pytest.raises(errors.InvalidValueError, match=r"has the tables.*has \[\].*min_bytes"),
    ):
        opened(run / "checkpoint-2", None, min_bytes="1GiB")
    for each in (path, None, tmp_path / "new"):
        assert same(logits(opened(run / "checkpoint-2", each, min_bytes=0)), expected)
    del kept  # its traceback had the model, which must not have kept the store locked


def test_adapters_that_peft_loads_get_their_rows_or_a_warning(saved, tmp_path, path):
    model = with_lora(opened(saved("gemma4"), path, optimizer=SGD(lr=1)))
    trainer(model, run := tmp_path / "run", max_steps=2, save_steps=1).train()
    expected = logits(model)
    with pytest.warns(errors.SsdtableWarning, match="saved with other rows"):
        model.load_adapter(run / "checkpoint-1", "earlier")
    ssdtable.store_of(model).close()
    for each in (path, tmp_path / "new", tmp_path / "new"):
        model = peft.PeftModel.from_pretrained(opened(saved("gemma4"), each), run / "checkpoint-2")
        assert same(logits(model), expected)
        assert not any(name.startswith("state-") for name in ssdtable.store_of(model).snapshots)
        ssdtable.store_of(model).close()


def test_adapters_of_a_frozen_table_go_on_another_base(saved, tmp_path, path):
    trainer(with_lora(opened(saved("gemma4"), None)), tmp_path, max_steps=1).train()
    base = opened(saved("gemma4", torch.bfloat16), path)
    before = rows_of(base)
    assert same(rows_of(peft.PeftModel.from_pretrained(base, tmp_path / "checkpoint-1")), before)


def test_a_trainer_leaves_the_tables_rate_and_snapshots_as_it_found_them(saved, tmp_path, path):
    model = with_lora(opened(saved("gemma4"), path, optimizer=(ours := SGD(lr=1))))
    before = [dict(group) for group in ours.param_groups]
    (each := trainer(model, tmp_path, max_steps=1, save_strategy="no")).train()
    assert ours.param_groups == before
    with pytest.warns(errors.SsdtableWarning, match="adapters alone"):
        each.save_model(tmp_path / "out")
    assert ssdtable.store_of(model).snapshots == []


def record_lookups(model, monkeypatch):
    """Returns lists that get the ids of each announced batch, and of each real lookup."""
    table, announced, asked = table_of(model), [], []
    upcoming = table._upcoming
    monkeypatch.setattr(table, "_upcoming", lambda ids: announced.append(ids) or upcoming(ids))
    table.register_forward_hook(lambda _, given, out: asked.append(given[0]))
    return announced, asked


def test_lookahead_finds_the_ids_and_changes_no_bit(kind, saved, tmp_path, monkeypatch):
    states = []
    for depth in (0, 1):
        model = opened(saved(kind), tmp_path / f"store-{depth}", optimizer=Adagrad(lr=0.1))
        announced, asked = record_lookups(model, monkeypatch)
        keywords = {"lookahead_depth": depth}
        trainer(model, tmp_path, keywords=keywords, max_steps=6, save_strategy="no").train()
        states.append(state_of(model))
        foreseen = [ids for ids in announced if ids.numel()]
        # The first two batches were drawn before the first pass had been watched.
        assert all_same(foreseen, asked[2:] if depth else [])
    assert all_same(*states)


def test_lookahead_takes_ids_where_it_cannot_work_them_out(saved, tmp_path, path, monkeypatch):
    model = opened(saved("gemma4"), path, optimizer=SGD())
    table_of(model).register_forward_pre_hook(lambda _, given: (95 - given[0],))
    with pytest.warns(errors.SsdtableWarning, match="cannot tell which ids.*lookahead_ids="):
        trainer(model, tmp_path, max_steps=1, save_strategy="no").train()
    announced, asked = record_lookups(model, monkeypatch)
    keywords = {"lookahead_ids": lambda batch: {TABLES["gemma4"]: 95 - batch["input_ids"]}}
    trainer(model, tmp_path, keywords=keywords, max_steps=3, save_strategy="no").train()
    assert len(asked) == 3
    assert all_same(announced, asked)


@pytest.mark.parametrize("combined", [False, True])
def test_with_a_given_optimizer_the_table_steps_once_a_step(combined, saved, tmp_path, path):
    model = opened(saved("gemma4"), path, optimizer=(ours := SGD(lr=1)))
    given = torch.optim.SGD(model.parameters(), 0.01)
    keywords = {"optimizers": (combine(given, ours) if combined else given, None)}
    each = trainer(model, tmp_path, keywords=keywords, max_steps=2, save_strategy="no")
    each.train()
    each.train()
    assert ssdtable.store.inspection.step_of(ssdtable.store_of(model), TABLES["gemma4"]) == 4


@pytest.mark.parametrize("keywords", [{"lookahead_depth": -1}, {"lookahead_ids": "input_ids"}])
def test_bad_arguments(keywords):
    with pytest.raises(errors.Error, match=next(iter(keywords))):
        Trainer(**keywords)
