"""The docs' programs, recipes and tables, against the code."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import gin
import pytest

from distmeta.config import bindings, recipes
from distmeta.config.load import load
from tests import samples

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def test_the_python_examples_run_and_learn(tmp_path):
    program = [*blocks("README.md", "python"), *blocks("docs/python.md", "python"), "print(slope)"]
    output = subprocess.check_output(
        [sys.executable, "-c", "\n".join(program)], cwd=tmp_path, text=True
    )
    accuracy, labels, *_, slope = output.splitlines()
    assert ast.literal_eval(accuracy)["mean"] > 0.85
    assert labels == "[0 1 2 3 4]"
    assert float(slope) == pytest.approx(0.5, abs=0.05)


def test_the_example_recipe_runs(command, tmp_path):
    (tmp_path / "mine.gin").write_text(*blocks("docs/recipes.md", "gin"))
    options = "--workdir", tmp_path / "run", *samples.overrides(STEPS=4, TASKS=3, EVAL_EPISODES=4)
    assert command("train", tmp_path / "mine.gin", *options)[0] == 0


@pytest.mark.parametrize(
    ("column", "recipe"), [(3, "sinusoid_maml"), (4, "omniglot_maml"), (5, "cifar_fs_maml")]
)
def test_the_table_of_macros_is_current(column, recipe, monkeypatch):
    lines = (ROOT / "docs/recipes.md").read_text().splitlines()
    rows = [line.split("|") for line in lines if re.match(r"\| `[A-Z_]+` \|", line)]
    listed = {
        row[1].strip(" `"): ast.literal_eval(row[column].strip())
        for row in rows
        if row[column].strip()
    }
    monkeypatch.setattr(gin, "get_configurable", lambda name: lambda: None)  # Read no data.
    load([recipes.find(recipe)])
    assert listed == {name: bindings.expand(gin.query_parameter(f"%{name}")) for name in listed}


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)
