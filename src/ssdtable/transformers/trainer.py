"""Extends transformers' Trainer to a model with tables on SSD."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback
from transformers.trainer_utils import get_last_checkpoint

from ssdtable import _core
from ssdtable._arguments import integer
from ssdtable.errors import InvalidTypeError, SsdtableWarning
from ssdtable.nn import hosts, lookahead
from ssdtable.nn.state import without_references
from ssdtable.optim import Optimizer, combine
from ssdtable.transformers import snapshots
from ssdtable.transformers.foresight import Foresight
from ssdtable.transformers.saving import save_pretrained


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """Trains a model and its tables on SSD. It takes all the arguments of transformers' Trainer.

    Each table is stepped by its own optimizer, under the Trainer's schedule and clipping, and its
    rows are read ahead. A table that has an optimizer is trained even if PEFT has frozen it.

    A checkpoint holds no rows, and refers to a snapshot of the store. Resuming returns the tables
    to that snapshot, and the Trainer deletes it along with the checkpoint. `save_model` writes a
    whole model with `save_pretrained`, but for a model with adapters it writes only those.

    To combine this class with another subclass of transformers' Trainer, name this one first.

    Args:
        lookahead_depth: The number of coming batches whose rows are read early, or 0 for none.
        lookahead_ids: A function that takes a batch and returns a dict of ids by table name. By
            default the ids are worked out from the batch's "input_ids".
    """

    def __init__(
        self,
        *arguments: Any,
        lookahead_depth: int = 8,
        lookahead_ids: Callable[[Any], Mapping[str, Tensor]] | None = None,
        **keywords: Any,
    ) -> None:
        depth = integer("lookahead_depth", lookahead_depth, 0, _core.MOST_ANNOUNCED // 2)
        if lookahead_ids is not None and not callable(lookahead_ids):
            raise InvalidTypeError(
                f"lookahead_ids must be a function of a batch, not {type(lookahead_ids).__name__}"
            )
        self._run = _Run(depth, lookahead_ids)
        super().__init__(*arguments, **keywords)
        self.add_callback(self._run)

    def train(self, resume_from_checkpoint: Any = None, *arguments: Any, **keywords: Any) -> Any:
        resumed = resume_from_checkpoint
        if resumed is True:
            resumed = get_last_checkpoint(self.args.output_dir)
        self._run.resumed = Path(resumed) if resumed else None
        if self._run.resumed:
            snapshots.check_can_restore(self.model, self._run.resumed)
        try:
            with _keeping_rates(_optimizers_of(self.model)):
                return super().train(resume_from_checkpoint, *arguments, **keywords)
        finally:
            self._run.stop_looking_ahead()

    def create_optimizer(self, model: Any = None) -> torch.optim.Optimizer:
        ours = _optimizers_of(self.model)
        given = super().create_optimizer(*([] if model is None else [model]))
        if self._has_adapters():
            for anchor in (a for each in ours for g in each.param_groups for a in g["params"]):
                anchor.requires_grad_(True)
        groups = {id(group) for group in given.param_groups}
        missing = [each for each in ours if id(each.param_groups[-1]) not in groups]
        self.optimizer = combine(given, *missing) if missing else given
        return self.optimizer

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *others: Any, **named: Any) -> Any:
        return super().get_batch_samples(self._run.ahead_of(epoch_iterator), *others, **named)

    def training_step(self, model: nn.Module, inputs: Any, *others: Any, **named: Any) -> Any:
        foresight = self._run.foresight
        with foresight.watching(inputs) if foresight else nullcontext():
            return super().training_step(model, inputs, *others, **named)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        with ExitStack() as saving:
            if _internal_call and output_dir is not None and hosts.tables_of(self.model):
                if self.args.should_save:
                    self._run.snapshots.take(self.model, Path(output_dir))
                if not snapshots.have_state(self.model):
                    saving.enter_context(without_references())
                saving.enter_context(hosts.saving_with(_save_checkpoint))
            elif not self._has_adapters():
                saving.enter_context(hosts.saving_with(_save_whole))
            super().save_model(output_dir, _internal_call)

    def _has_adapters(self) -> bool:
        return hosts.saves_adapters(self.accelerator.unwrap_model(self.model))


def _optimizers_of(model: nn.Module) -> list[Optimizer]:
    tables = hosts.tables_of(model).values()
    return list(dict.fromkeys(table.optimizer for table in tables if table.optimizer))


@contextmanager
def _keeping_rates(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    """A table's optimizer outlives the Trainer, whose schedule would leave it at a rate of 0.

    One that a scheduler has already marked follows that scheduler, and is left to it.
    """
    rates = {
        each: [group["lr"] for group in each.param_groups]
        for each in optimizers
        if "initial_lr" not in each.param_groups[0]
    }
    try:
        yield
    finally:
        for optimizer, before in rates.items():
            for group, rate in zip(optimizer.param_groups, before, strict=False):
                group["lr"] = rate
                group.pop("initial_lr", None)


def _save_checkpoint(model: PreTrainedModel, folder: str, **named: Any) -> None:
    """The Trainer resumes by `load_state_dict`, which passes over keys that saving converted."""
    type(model).save_pretrained(model, folder, **named | {"save_original_format": False})


def _save_whole(model: PreTrainedModel, folder: str, **named: Any) -> None:
    save_pretrained(model, folder, is_main_process=named.get("is_main_process", True))


class _Run(TrainerCallback):  # type: ignore[misc]
    """What the tables need during a call of `train`."""

    def __init__(self, depth: int, ids: Callable[[Any], Mapping[str, Tensor]] | None) -> None:
        self._depth, self._ids = depth, ids
        self.resumed: Path | None = None
        self.snapshots = snapshots.Snapshots()
        self.foresight: Foresight | None = None
        self._model: nn.Module | None = None  # while its tables are looked ahead for
        self._epoch: tuple[Iterator[Any], Iterator[Any]] | None = None  # its batches, and ours

    def ahead_of(self, batches: Iterator[Any]) -> Iterator[Any]:
        ids = self.foresight.ids if self.foresight else self._ids
        if self._model is None or ids is None:
            return batches
        if self._epoch is None or self._epoch[0] is not batches:
            self._epoch = None  # the last epoch withdraws its announcements before the next begins
            self._epoch = batches, iter(lookahead(self._model, batches, ids=ids, depth=self._depth))
        return self._epoch[1]

    def stop_looking_ahead(self) -> None:
        self._epoch = self._model = self.foresight = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        model = named["model"]
        if not hosts.tables_of(model):
            return
        if self.resumed:
            snapshots.restore(model, self.resumed)
        if self._depth:
            self._model, self.foresight = model, None if self._ids else Foresight(model)
        if args.push_to_hub and args.hub_strategy != "end":
            warnings.warn(
                "a checkpoint does not hold the tables' rows, so the hub has no whole model until "
                'the end; pass hub_strategy="end"',
                SsdtableWarning,
                stacklevel=1,
            )

    def on_save(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        self.snapshots.prune(named["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **named: Any) -> None:
        model = named["model"]
        self.stop_looking_ahead()
        if args.load_best_model_at_end and state.best_model_checkpoint and hosts.tables_of(model):
            snapshots.restore(model, Path(state.best_model_checkpoint))
        for store in snapshots.writable_stores(model):
            store.commit()
        self.snapshots.prune(model)
