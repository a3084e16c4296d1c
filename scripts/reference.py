"""Prints docs/api.md from the docstrings. `python -m scripts.reference` runs it."""

import dataclasses
import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from ssdtable.optim import Optimizer

MODULES = (
    "ssdtable",
    "ssdtable.optim",
    "ssdtable.formats",
    "ssdtable.fbgemm",
    "ssdtable.torchrec",
    "ssdtable.transformers",
)
# Classes that users meet, as bases, and do not import.
MET = (
    "ssdtable.nn.module.TableModule",
    "ssdtable.nn.single_table.SingleTable",
)
RESULTS = ("Loaded", "Published")
# Overrides of torch's and transformers' methods that add nothing for a user.
INHERITED = (
    *("extra_repr", "named_parameters", "add_param_group", "zero_grad"),
    *("train", "create_optimizer", "get_batch_samples", "training_step", "save_model"),
)

HEADING = """# API reference

These names, [the errors](store.md#errors) and [the commands](cli.md) are all that is public.
`make format` writes this page from the docstrings."""


def signature(name: str, function: Any) -> str:
    """Without annotations, and without `self`."""
    parameters = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    return name + re.sub(r"<(\w+\.\w+): [^>]+>", r"\1", str(inspect.Signature(bare)))


def members(kind: type) -> Iterator[tuple[str, Any]]:
    for name, member in vars(kind).items():
        # torch gives an optimizer's class a `step` of its own when one is first made.
        if name.startswith("_") or name in INHERITED or (name == "step" and kind is not Optimizer):
            continue
        if isinstance(member, property):
            yield f"{kind.__name__}.{name}", member
        elif inspect.isfunction(member) or isinstance(member, classmethod):
            yield signature(f"{kind.__name__}.{name}", getattr(kind, name)), getattr(kind, name)


def entries() -> Iterator[tuple[str, str, Any]]:
    """Each with its module, and its name and arguments."""
    for path in MODULES:
        module = import_module(path)
        for name in module.__all__:
            found = getattr(module, name)
            if inspect.ismodule(found):
                continue
            made_by_users = name not in ("Store", "Error", "Optimizer", "TrainPipeline", *RESULTS)
            yield path, signature(name, found) if made_by_users else name, found
            yield from (
                (path, *each) for each in (members(found) if inspect.isclass(found) else ())
            )
    for path in MET:
        module, _, name = path.rpartition(".")
        found = getattr(import_module(module), name)
        yield "Base classes", name, found
        yield from (("Base classes", *each) for each in members(found))


def prose(found: Any) -> str:
    """A docstring's sections of arguments become lists."""
    text = inspect.cleandoc(found.__doc__ or "")
    text = re.sub(r"(?m)^ {4}(?=\S)", "- ", re.sub(r"(?m)^ {8}", "  ", text))
    text = re.sub(
        r"(?m)^- ([\w, ]+):", lambda match: f"- `{match[1].replace(', ', '`, `')}`:", text
    )
    generated = dataclasses.is_dataclass(found) and text.startswith(f"{found.__name__}(")
    return "" if generated else text.replace(":\n- ", ":\n\n- ")


def page() -> str:
    parts, current = [HEADING], None
    for module, title, found in entries():
        if module != current:
            parts.append(f"## {(current := module)}")
        name = title.partition("(")[0]
        parts.append(f"{'####' if '.' in name else '###'} {name}")
        parts += filter(None, [f"`{title}`" if title != name else "", prose(found)])
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    print(page(), end="")
