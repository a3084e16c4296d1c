"""What is released is kept for good: a line of public_surface.txt may grow, but never go."""

import argparse
import dataclasses

import pytest

from scripts import reference
from ssdtable import errors
from ssdtable.cli.parser import build_parser
from ssdtable.nn.single_table import TableOptions
from tests.support.processes import ROOT, run_python

pytest.importorskip("torchrec")


def commands(parser):
    flags = []
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for each in action.choices.values():
                yield from commands(each)
        elif action.dest != "help":
            flags.append((action.option_strings or [action.metavar])[0])
    yield " ".join([parser.prog, *flags])


def surface():
    from ssdtable.torchrec.rank import Settings

    yield from (f"{module}: {title}" for module, title, _ in reference.entries())
    yield f"module keywords: {', '.join(sorted(TableOptions.__annotations__))}"
    yield f"sharders keywords: {', '.join(field.name for field in dataclasses.fields(Settings))}"
    for name, kind in vars(errors).items():
        if isinstance(kind, type):
            yield f"ssdtable.errors: {name}({', '.join(base.__name__ for base in kind.__bases__)})"
    yield from commands(build_parser())


def test_the_public_surface_is_as_pinned():
    assert list(surface()) == (ROOT / "tests/public_surface.txt").read_text().splitlines()


def test_the_api_reference_is_current():
    assert (ROOT / "docs/api.md").read_text() == reference.page(), "run `make format`"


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
