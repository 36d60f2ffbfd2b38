"""Every example runs as a script, prints what docs/examples.md says, and draws its plot."""

import re
import runpy
from pathlib import Path

import matplotlib
import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("script", sorted((ROOT / "examples").glob("*.py")), ids=lambda script: script.stem)
def test_example_prints_and_draws_what_the_docs_show(script, tmp_path, monkeypatch, capsys):
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    plt.close("all")

    page = (ROOT / "docs" / "examples.md").read_text(encoding="utf-8")
    section = next(section for section in page.split("\n## ") if f"[examples/{script.name}]" in section)
    assert re.search(r"```text\n(.*?)```", section, re.DOTALL)[1] in capsys.readouterr().out
    assert f"(images/{script.stem}.png)" in section
    assert (ROOT / "docs" / "images" / f"{script.stem}.png").exists()
    assert plt.imread(f"{script.stem}.png").std() > 0.05
