"""The base of the modules: their store, cache and optimizer."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from ssdtable import kernels
from ssdtable._eager import eager
from ssdtable.cache import budget
from ssdtable.cache.device.devices import CPU, Device, checked_device
from ssdtable.errors import InvalidTypeError, SsdtableWarning, UnsupportedError
from ssdtable.nn import options as keywords
from ssdtable.nn import replicas, state
from ssdtable.nn.options import Options
from ssdtable.nn.visited import VisitedModule
from ssdtable.optim.base import rule_of
from ssdtable.runtime import scaling
from ssdtable.runtime.autograd import look_up
from ssdtable.runtime.batch import Batch, signed
from ssdtable.runtime.collectives import in_a_group
from ssdtable.runtime.features import Features
from ssdtable.runtime.groups import Groups
from ssdtable.runtime.lookahead import Lookahead, Upcoming
from ssdtable.runtime.placement import Placement
from ssdtable.runtime.shared_cache import Budgets, SharedCache, whole_budgets
from ssdtable.runtime.stats import Meter, Stats
from ssdtable.runtime.trainer import Trainer
from ssdtable.store import upkeep
from ssdtable.store.claiming import Claim, claim_tables
from ssdtable.store.handle import Handle, Reference, Request

if TYPE_CHECKING:
    from typing_extensions import Self

_T = TypeVar("_T")


class TableModule(VisitedModule):
    """This is the base of `EmbeddingTables`, `EmbeddingBag` and `Embedding`, which all take the
    keywords below.

    Keyword arguments:
        optimizer: It is required. Pass one from `ssdtable.optim`, or None to freeze the tables.
        path: The store is in this folder, and is created if there is none. By default it is in a
            temporary folder, which is deleted when the module closes.
        store: The module uses this open `Store` in place of a `path`. Modules that share a store
            commit together.
        cache: Cached rows, their optimizer state and their directory take at most this many bytes.
            The default is "256MiB". A `SharedCache` gives several modules one budget.
        host_cache: A second cache of this many bytes is kept in RAM, between a GPU's cache and the
            disk. By default there is none.
        seed: It decides a new table's initial rows. The default is the seed of an existing store,
            or else a draw from torch's generator.
        fused: If it is true, `backward()` itself updates the rows. That is faster, but leaves no
            gradient to accumulate, clip by norm or unscale.
        reset_state: If it is true, the tables' stored optimizer state is discarded. Changing the
            optimizer of a trained table requires that.
        kernels: It is "cuda", "avx512", "avx2", "baseline" or "reference". The default is the
            fastest that the device can run.
        directory: It is "device" or "host", and says where batches are planned and their rows are
            found in the cache. The default is "device" on a GPU. Results are the same either way.
        output_dtype: `forward` casts its float32 result to this dtype. If you give one, `half()`
            and `to(dtype)` change it later.
        distributed: In a job of several ranks, "replicated" gives each a copy of the tables and
            averages their gradients, and "local" lets each train tables of its own.
        missing: With "zeros", an id that `Store.contains` does not find gives zeros, after `eval()`
            or with no optimizer. With "init", the default, it gives its initial row.
        read_only, engine, io_memory, io_threads, keep_snapshots: These are as for `Store.open`.

    Attributes:
        store: This is the open `Store` that holds the tables.
        optimizer, fused, output_dtype: These hold the keywords of the same names. Do not set them.
        anchor_0: Each trainable table has an anchor, numbered from 0. It is a Parameter of one
            element, whose `.grad` is the norm of the table's gradient.
    """

    _directory: str | None = None  # for pickles that lack it
    _distributed: str | None = None  # likewise
    _zeros = False  # likewise
    _if_scaled = staticmethod(scaling.refuse)

    def __init__(self, features: Features, device: Device, options: Options) -> None:
        super().__init__()
        keywords.check(options)
        device = checked_device(device)
        self.optimizer = optimizer = options["optimizer"]
        self.fused = bool(options.get("fused"))
        self.output_dtype = options.get("output_dtype")
        self._distributed = options.get("distributed")
        self._zeros = options.get("missing") == "zeros"
        self._kernels = options.get("kernels")
        self._directory = options.get("directory")
        kernels.checked_name(self._kernels, device)
        budgets = keywords.budgets(options, features, device)
        self._owns_store = options.get("store") is None
        self.store, created = keywords.open_store(options)
        try:
            handle = Handle(self.store)
            with handle.job():
                with handle.transaction():
                    place = self._placement(handle, device, features, budgets)
                claim = Claim(
                    features.tables,
                    self._rule(),
                    bool(options.get("reset_state")),
                    options.get("seed"),
                )
                features = replace(features, tables=claim_tables(self.store, claim, self._fill))
                if created and options.get("path") is not None:
                    self.store.commit()
                with handle.transaction():
                    self._groups = Groups(handle, features, budgets, optimizer, place)
                    self._meter = Meter(self._groups)
            self._groups.join_shared_cache()
        except BaseException:
            if created:
                upkeep.take_back(self.store)
            if self._owns_store:
                self.store.close(commit=False)
            raise
        self._trainer = (
            Trainer(self._groups, optimizer, self.fused, self._if_scaled) if optimizer else None
        )
        for index, anchor in enumerate(self._trainer.anchors if self._trainer else ()):
            self.register_parameter(f"anchor_{index}", anchor)
        if self._distributed == replicas.REPLICATED and not self.store.read_only:
            try:
                self._replica = replicas.Replica(self.store, self._groups.names, self._trainer)
            except BaseException:
                self.close(commit=False)
                raise

    def _rule(self) -> str | None:
        """Returns the name that the store knows the module's optimizer by."""
        return rule_of(self.optimizer).name if self.optimizer else None

    @property
    def device(self) -> torch.device:
        """The cache and the output are on this device."""
        return self._groups.place.device

    @eager
    def _read(self, table: str, ids: Any) -> Tensor:
        self._groups.check()
        return torch.from_numpy(self.store.read(table, signed(ids))).to(self.device)

    def _fill(self) -> None:
        """Writes the rows that the module needs in its tables before it starts."""

    def _look_up(self, batch: Batch, *, detached: bool = False) -> Tensor:
        trainer = None if detached else self._trainer
        if self._replica:
            self._replica.before_lookup()
        elif trainer and not self._distributed and in_a_group() and self._trains():
            replicas.check_alone()
        if trainer and torch.is_grad_enabled():
            self._check_anchors_are_in_place()
        if batch.weights is not None:
            batch = batch._replace(weights=self._groups.bring(batch.weights))
        self._follow_mode()
        out = look_up(self._groups, trainer, batch)
        if trainer and self._replica:
            self._replica.after_lookup(out)
        return out

    def _follow_mode(self) -> None:
        if self._zeros:
            self._groups.give_zeros(not (self.training and self.optimizer))

    def _trains(self) -> bool:
        return torch.is_grad_enabled() and any(each.requires_grad for each in self._anchors())

    def _anchors(self) -> list[Parameter]:
        return self._trainer.anchors if self._trainer else []

    def _anchor_names(self) -> list[str]:
        return [f"anchor_{index}" for index in range(len(self._anchors()))]

    def _set_trainable(self, trainable: bool) -> None:
        """Freezes or unfreezes the tables, and no parameter that a subclass has added."""
        if trainable and not self.optimizer:
            message = "a table with optimizer=None stays frozen; open it with an optimizer to train"
            warnings.warn(message, SsdtableWarning, stacklevel=3)
        for anchor in self._anchors():
            anchor.requires_grad_(trainable)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or unfreezes the tables. A module with `optimizer=None` stays frozen."""
        self._set_trainable(requires_grad)
        return super().requires_grad_(requires_grad)

    def _cast(self, out: Tensor) -> Tensor:
        return out if self.output_dtype is None else out.to(self.output_dtype)

    def _upcoming(self, *inputs: Any, **named: Any) -> Batch:
        """Returns the batch that names the rows of these arguments of `forward`."""
        raise NotImplementedError

    @eager
    def prefetch(self, *inputs: Any, **named: Any) -> None:
        """Starts reading a later batch's rows, and returns without waiting for them.

        It takes the arguments of `forward`; a single table needs only the ids.
        """
        self._follow_mode()
        self._groups.prefetch(self._groups.announce(self._upcoming(*inputs, **named)))

    def lookahead(
        self, loader: Iterable[_T], ids: Callable[[_T], Any] | None = None, depth: int = 8
    ) -> Lookahead[_T]:
        """Iterates over `loader`, and reads the rows of later batches in the background.

        `ids` takes a batch, and returns the argument of `prefetch` for it, or a tuple or list of
        those arguments. By default the batch itself is used. Results do not change. `depth` batches
        wait in memory, so the loader must not reuse their tensors.
        """
        if ids is not None and not callable(ids):
            raise InvalidTypeError(f"ids must be a function of a batch, not {type(ids).__name__}")

        def upcoming(batch: _T) -> Upcoming:
            yield self._groups, lambda: upcoming_batch(self, ids(batch) if ids else batch)

        return Lookahead(loader, depth, upcoming, [self._groups])

    def stats(self) -> Stats:
        """Returns hit rates, disk traffic, time spent waiting, and memory against each budget."""
        if not self._groups.budgets.cache_bytes:
            self._groups.follow_the_store()
        with self._groups.handle.transaction():
            self._groups.check()
            return self._meter.read(self._groups)

    def reset_stats(self) -> None:
        """Zeroes the counts of `stats()`."""
        with self._groups.handle.transaction(checked=False):
            if self._groups.handle.is_open:
                self._meter = Meter(self._groups)

    def commit(self, meta: Mapping[str, Any] | None = None) -> None:
        """Commits the whole store, as `Store.commit` does. Rows stay cached."""
        self._groups.check()
        self.store.commit(meta)
        self._warn_of_non_finite()

    def _warn_of_non_finite(self) -> None:
        """On a GPU, the last steps have ended before their counts could reach the host."""
        if self._trainer:
            self._trainer.warn_of_non_finite(wait=True)

    def refresh(self) -> bool:
        """Moves a read-only module's store on to its last commit, as `Store.refresh` does."""
        self._groups.check()
        return self.store.refresh()

    def close(self, *, commit: bool = True) -> None:
        """Commits, unless `commit` is false, and frees the cache.

        It also closes the store, if the module opened that itself. One that was given as `store=`
        stays open. So does the store of a model from `offload`, which `store_of(model)` returns.
        """
        store, commit = self.store, commit and self._groups.handle.is_open
        if self._groups.closed:
            return
        try:
            if self._owns_store:
                store.close(commit=commit)
            elif commit and not store.read_only:
                store.commit()
        finally:
            if self._trainer:
                self._trainer.close()
            self._groups.close()
        if commit:
            self._warn_of_non_finite()

    def _weight_keys(self) -> dict[str, str]:
        """Returns the key of each table's dense weight in a torch module's state_dict."""
        return {table.name: f"{table.name}.weight" for table in self._groups.features.tables}

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        self._groups.check()
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._anchor_names():
            del destination[prefix + name]
        if state.wants_references():
            reference, lease = self._groups.handle.save(self._groups.names)
            reference = replace(reference, rank=replicas.own_rank(self._distributed))
            destination[prefix + state.REFERENCE] = state.as_tensor(reference, lease)

    def _blank_reference(self) -> Tensor:
        return state.as_tensor(Reference("", None, dict.fromkeys(self._groups.names)))

    def _request(self, saved: object) -> Request:
        reference = state.as_reference(saved)
        replicas.check_own(self._distributed, reference.rank)
        return Request(self._groups.names, reference, self._rule())

    def _requests_to_come(self) -> list[Request]:
        """Returns what the running `load_state_dict` asks of all the modules on this store."""
        return [
            module._request(saved)  # noqa: SLF001
            for module, saved in state.references_being_loaded(TableModule)
            if module.store is self.store and not module._groups.closed  # noqa: SLF001
        ]

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        if self._groups.closed:
            self._groups.check()
        # torch runs the hooks and loads what a subclass has added. What it leaves is the tables'.
        absent: list[str] = []
        left: list[str] = []
        anchors = {name: self._parameters[name] for name in self._anchor_names()}
        self._parameters.update(dict.fromkeys(anchors))
        try:
            super()._load_from_state_dict(
                state_dict, prefix, local_metadata, True, absent, left, error_msgs
            )
        finally:
            self._parameters.update(anchors)
        missing_keys.extend(absent)
        own = {key[len(prefix) :]: state_dict.get(key) for key in left}
        if state.REFERENCE in own:
            request = self._request(own[state.REFERENCE])
            with self._replica.loading() if self._replica else nullcontext():
                self._groups.handle.load(request, self._requests_to_come)
            unexpected_keys.extend(prefix + key for key in own if key != state.REFERENCE)
            return
        missing, unexpected = state.load_dense(self.store, self._weight_keys(), own)
        missing_keys.extend(prefix + key for key in missing)
        unexpected_keys.extend(prefix + key for key in unexpected)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self.close(commit=error_type is None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        # Rows keep their stored dtype, and anchors stay float32, under `.half()` and its like.
        probe = fn(torch.empty(0, dtype=self.output_dtype or torch.float32, device=self.device))
        device, self.output_dtype = checked_device(probe.device), self.output_dtype and probe.dtype
        groups, names = self._groups, self._anchor_names()
        self._parameters.update(zip(names, self._anchors(), strict=True))  # a twin may have moved
        ours = {each for anchor in self._anchors() for each in (anchor, anchor.grad)}
        with ExitStack() as moving:
            if moves := device != self.device:
                moving.enter_context(groups.handle.job())
                groups.check()
                budgets = groups.whole_budgets
                groups.move(self._placement(groups.handle, device, groups.features, budgets))
            super()._apply(lambda t: t.to(device) if t in ours else fn(t), recurse)  # type: ignore[no-untyped-call]
            if self._trainer and moves:
                self._trainer.move([self.get_parameter(name) for name in names])
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A read-only module's copy opens the store again, with an empty cache."""
        if not self.store.read_only:
            raise UnsupportedError(
                f"a writable {type(self).__name__} cannot be copied or pickled, because its rows "
                "are in a store; save its state_dict(), or open it with read_only=True"
            )
        groups = self._groups
        groups.check()
        groups.follow_the_store()
        return {**super().__getstate__(), "_groups": (groups.features, groups.budgets, self.device)}  # type: ignore[no-untyped-call]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        features, budgets, device = state["_groups"]
        handle = Handle(self.store)
        with handle.transaction():
            is_shallow_copy = handle.in_use(features.tables[0].name)
        if is_shallow_copy:
            self.store, self._owns_store = copy(self.store), True
            handle = Handle(self.store)
        with handle.transaction():
            place = self._placement(handle, checked_device(device), features, budgets)
            self._groups = Groups(handle, features, budgets, None, place)
            self._meter = Meter(self._groups)

    def _placement(
        self,
        handle: Handle,
        device: torch.device,
        features: Features,
        budgets: Budgets | SharedCache,
    ) -> Placement:
        budgets = whole_budgets(budgets) if isinstance(budgets, SharedCache) else budgets
        name = self._kernels if self._kernels in kernels.available(device) else None
        size, needs = budgets.cache_bytes, features.needs(self.optimizer)
        directory = budget.choose_directory(self._directory, device != CPU, size, needs)
        return Placement(handle, device, kernels.checked_name(name, device), directory, size)


def upcoming_batch(module: TableModule, inputs: Any) -> Batch:
    """Takes the argument of `prefetch`, or a tuple or list of its arguments."""
    # A DataLoader turns tuples into lists, but a list of plain numbers is ids.
    several = isinstance(inputs, tuple | list) and inputs and hasattr(inputs[0], "__len__")
    module._follow_mode()  # noqa: SLF001
    return module._upcoming(*(inputs if several else [inputs]))  # noqa: SLF001


def groups_of(module: TableModule) -> Groups:
    return module._groups  # noqa: SLF001


def give_store_to(module: TableModule) -> None:
    """Makes closing the module close its store, as if the module had opened it."""
    module._owns_store = True  # noqa: SLF001


def dense_parameters(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    """Returns the parameters of the model's layers in memory, for one of torch's optimizers.

    It leaves out each table's anchor, which is the Parameter of one element that stands for the
    table in `model.parameters()`.
    """
    tables = [module for module in model.modules() if isinstance(module, TableModule)]
    anchors = {anchor for module in tables for anchor in module._anchors()}  # noqa: SLF001
    return [parameter for parameter in model.parameters() if parameter not in anchors]
