"""Follows docs/tutorial.md word for word, with the commands of the Python that runs the tests."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[2] / "docs/tutorial.md"
NUMBER = re.compile(r"\d[\d,]*(?:\.\d+)?")


def words_and_numbers(text):
    text = " ".join(text.split())
    return NUMBER.sub("#", text), [float(each.replace(",", "")) for each in NUMBER.findall(text)]


@pytest.mark.timeout(600)
def test_the_tutorial_prints_what_it_shows(tmp_path):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    checked = 0
    for language, text in re.findall(r"```(\w+)\n(.*?)```", PAGE.read_text(), re.DOTALL):
        if language == "python":
            (tmp_path / text.split()[1]).write_text(text)
        elif language == "sh":
            command = ["sh", "-ec", text]
            done = subprocess.run(
                command, cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert done.returncode == 0, done.stderr
            assert "Warning" not in done.stderr
        else:
            (words, numbers), shown = words_and_numbers(done.stdout), words_and_numbers(text)
            assert (words, numbers) == (shown[0], pytest.approx(shown[1], rel=0.03)), done.stdout
            checked += 1
    assert checked == 5
