"""Turns one of torch's embedding modules into one of ours, and keeps all else that it has.

The result is still an instance of its old class. Ours comes between a subclass and torch's, so the
subclass's `forward` stays, and its `super().forward` reaches the store.
"""

from functools import cache
from typing import Any

from torch import nn

from ssdtable.nn.embedding import Embedding
from ssdtable.nn.embedding_bag import EmbeddingBag
from ssdtable.nn.lookups import checked_rules
from ssdtable.nn.single_table import SingleTable, share_table

TorchModule = nn.Embedding | nn.EmbeddingBag

_SHARED = ("padding_idx", "max_norm", "norm_type", "scale_grad_by_freq", "sparse")
_OF_BAGS = ("mode", "include_last_offset")
_OF_INSTANCES = (
    "name", "store", "optimizer", "fused", "output_dtype",
    "_attributes", "_groups", "_kernels", "_meter", "_owns_store", "_trainer",
)  # fmt: skip


def arguments_of(module: TorchModule) -> dict[str, Any]:
    """Returns the module's arguments, apart from its shape, by name."""
    is_bag = isinstance(module, nn.EmbeddingBag)
    given = {key: getattr(module, key) for key in (*_SHARED, *(_OF_BAGS if is_bag else ()))}
    return given | {"padding_idx": checked_rules(module, len(module.weight)).padding_idx}


def kind_for(module: TorchModule) -> type[Embedding | EmbeddingBag]:
    return EmbeddingBag if isinstance(module, nn.EmbeddingBag) else Embedding


def clash(module: TorchModule) -> str | None:
    """Returns a name that both the module's subclass and our class give a meaning to."""
    ours = {*dir(kind_for(module)), *_OF_INSTANCES} - {*dir(nn.Embedding), *dir(nn.EmbeddingBag)}
    # These mean the same in both.
    ours -= {"weight", "num_embeddings", "device"}
    if type(module) not in (nn.Embedding, nn.EmbeddingBag):
        sizes = zip(("num_embeddings", "embedding_dim"), module.weight.shape, strict=True)
        ours |= {name for name, size in sizes if getattr(module, name) != size}
    return min((name for name in ours.intersection(dir(module)) if name[:2] != "__"), default=None)


def is_plain(module: TorchModule) -> bool:
    """Whether nothing in the module can refer to the module itself."""
    hooks = [
        getattr(module, f"_{way}{when}_hooks")
        for way in ("forward", "backward")
        for when in ("", "_pre")
    ]
    hooks += [module._load_state_dict_pre_hooks]  # these may hold a weak reference to it
    exact = type(module) in (nn.Embedding, nn.EmbeddingBag)
    # A `forward` of its own, like what `module.compile()` leaves, is bound to it.
    return exact and not any(hooks) and not any(map(callable, vars(module).values()))


def convert(module: TorchModule, table: SingleTable, *, in_place: bool) -> SingleTable:
    """Returns the module, or a copy of it, with the rows of `table` in place of its weight."""
    arguments, state = arguments_of(module), vars(module)
    theirs: type = type(module)
    made: Any = module
    if in_place:
        made.__class__ = _class_for(theirs)
    else:
        made = _blank(theirs)
        vars(made).update(
            {k: v.copy() if isinstance(v, dict | set) else v for k, v in state.items()}
        )
    del made._parameters["weight"]
    share_table(table, made)
    vars(made).update(arguments)
    vars(made).pop("num_embeddings", None)
    return made  # type: ignore[no-any-return]


@cache
def _class_for(theirs: type) -> type[SingleTable]:
    def reduce(self: SingleTable, protocol: int) -> tuple[Any, ...]:
        return _blank, (theirs,), self.__getstate__()

    bases: tuple[type, ...]
    if theirs in (nn.Embedding, nn.EmbeddingBag):
        bases = Embedding if theirs is nn.Embedding else EmbeddingBag, theirs
    else:
        bases = (
            theirs,
            _class_for(nn.Embedding if issubclass(theirs, nn.Embedding) else nn.EmbeddingBag),
        )
    return type(theirs)(theirs.__name__, bases, {"__reduce_ex__": reduce, "__module__": __name__})


def _blank(theirs: type) -> SingleTable:
    """Pickles name this function, since the class that it makes has no name to import."""
    return object.__new__(_class_for(theirs))
