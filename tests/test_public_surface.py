"""What is released is kept for good: a line of public_surface.txt may grow, but never go."""

import argparse
import dataclasses
from tempfile import TemporaryDirectory

import pytest
import torch

import ssdtable
from scripts import reference
from ssdtable import errors
from ssdtable.cli.parser import _OPTIMIZERS, build_parser
from ssdtable.formats.registry import FORMATS
from ssdtable.nn.single_table import TableOptions
from ssdtable.optim.rules import RULES, SGD
from tests.support.processes import ROOT, run_python

pytest.importorskip("torchrec")


def commands(parser):
    flags = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from commands(each)
            if parser.prog != "ssdtable":
                return
        elif action.dest != "help":
            flags += action.option_strings or [action.metavar]
    yield " ".join([parser.prog, *flags])


def surface():
    from ssdtable.torchrec.rank import Settings

    yield from (f"{module}: {title}" for module, title, _ in reference.entries())
    yield f"module keywords: {', '.join(sorted(TableOptions.__annotations__))}"
    yield f"sharders keywords: {', '.join(field.name for field in dataclasses.fields(Settings))}"
    for name, kind in vars(errors).items():
        if isinstance(kind, type):
            yield f"ssdtable.errors: {name}({', '.join(base.__name__ for base in kind.__bases__)})"
    yield f"formats: {', '.join(FORMATS)}"
    for kind, shape in (
        (ssdtable.Embedding, (1, 1)),
        (ssdtable.EmbeddingBag, (1, 1)),
        (ssdtable.EmbeddingTables, ([ssdtable.Table("t", 1, 1)],)),
    ):
        with TemporaryDirectory() as path, kind(*shape, path=path, optimizer=SGD()) as module:
            own = sorted(n for n in set(dir(module)) - set(dir(torch.nn.Module())) if n[0] != "_")
            yield f"{kind.__name__} has: {', '.join(own)}; and saves {list(module.state_dict())}"
    for kind in (ssdtable.Published, ssdtable.formats.Loaded):
        yield f"{kind.__name__} has: {', '.join(field.name for field in dataclasses.fields(kind))}"
    yield from commands(build_parser())


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == (ROOT / "tests/public_surface.txt").read_text().splitlines()


def test_the_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == reference.page(), "run `make format`"


def test_the_commands_know_every_optimizer():
    assert tuple(rule.__name__ for rule in RULES) == _OPTIMIZERS


def test_help_waits_for_no_heavy_import():
    code = """
        import contextlib, json, sys
        from ssdtable.cli import main
        for flag in ("--help", "--version"):
            with contextlib.suppress(SystemExit):
                main([flag])
        print(json.dumps(sorted({"numpy", "torch", "rich", "pyarrow"} & sys.modules.keys())))
    """
    assert run_python(code) == []
