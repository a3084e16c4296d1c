import re
import runpy
import shutil
import sys

import pytest
import tokenizers
import transformers

from tests.support.language_models import MIN_BYTES, TABLES, logits, same, stock
from tests.support.processes import ROOT

pytest.importorskip("peft")


def test_the_example_learns_resumes_and_saves(saved, tmp_path, monkeypatch, capsys):
    source, out = shutil.copytree(saved("qwen4_exp"), tmp_path / "model"), tmp_path / "out"
    words = {word: number for number, word in enumerate("abcdefgh")}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(source)
    (file := tmp_path / "text").write_text("c d e f g h d f " * 8)
    losses = []
    for steps in (2, 4):
        arguments = source, file, out, "--steps", steps, "--min-bytes", MIN_BYTES
        monkeypatch.setattr(sys, "argv", ["example", *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples/tune_language_model.py"), run_name="__main__")
        printed = capsys.readouterr().out
        assert f"{TABLES['qwen4_exp']} stays on disk" in printed
        assert re.search(r"holds [1-9]\d+ changed rows", printed)
        losses += map(float, re.findall(r"Loss ([\d.]+)", printed))
    assert losses[1] < losses[0]
    assert not same(logits(stock("qwen4_exp", out / "model")), logits(stock("qwen4_exp", source)))
